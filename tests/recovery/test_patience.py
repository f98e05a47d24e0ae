"""What a flow does while a service, the store or Prefect is away."""

import io
import itertools
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prefect import flow

from histoaudit.api.services import require_remote_services
from histoaudit.core import patience, replicas
from histoaudit.core.blobs import open_blobs
from histoaudit.core.calls import Call
from histoaudit.core.client import LOST_AT_WORK, Client
from histoaudit.core.errors import UnavailableError
from histoaudit.core.flow_runs import FlowRuns
from histoaudit.core.s3 import S3Blobs
from histoaudit.core.s3_place import S3Place
from histoaudit.core.server import serving
from histoaudit.core.settings import Settings
from histoaudit.flows import calls
from histoaudit.flows.launch import connected
from histoaudit.flows.prefect_server import temporary_server
from histoaudit.flows.session import Session
from histoaudit.v1.tiling_pb2 import TileSlideRequest
from histoaudit.worker import silences
from tests.support.servers import free_port
from tests.support.toy_services import Waiting, settings_in, until

AWAY = UnavailableError("The store failed.", "store_unavailable")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(patience, "FIRST_PAUSE_S", 0.001)


@pytest.fixture(scope="module")
def server():
    with temporary_server() as started:
        yield started


@pytest.fixture
def tile(server, store):
    """Starts a flow that tiles so many slides, and returns its future."""

    def start(address, slides, patience_s=600, parallel_calls=2):
        client = stack.enter_context(Client({"tiling": address}))
        requests = [TileSlideRequest(mark=str(number)) for number in range(slides)]

        def run():
            session = Session(store, client, parallel_calls=parallel_calls)
            with connected(server), session.active(), Call(patience_s=patience_s).active():
                return flow(lambda: len(calls.fan_out("Tiling", requests)), name="tiling")()

        return pool.submit(run)

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        yield start


def test_the_flow_fills_the_replicas_that_there_are_now_and_makes_no_further_task(tile, tmp_path, monkeypatch):
    port, ips, made = free_port(), ["127.0.0.1"], []
    real = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        return [each for ip in (ips if host == "localhost" else [host]) for each in real(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for module in (replicas, calls):
        monkeypatch.setattr(module, "LOOK_UP_EVERY_S", 0.05)
    monkeypatch.setattr(calls, "_addressed", lambda request, real=calls._addressed: made.append(1) or real(request))
    first, second = (Waiting(settings_in(tmp_path)) for _ in range(2))
    with serving({"tiling": first}, f"127.0.0.1:{port}"), serving({"tiling": second}, f"127.0.0.2:{port}"):
        done = tile(f"localhost:{port}", 20)
        until(lambda: len(first.started) == 2, 300)
        ips.append("127.0.0.2")
        until(lambda: len(second.started) == 2)

        assert (len(first.started), len(made)) == (2, 4)
        first.release.set()
        second.release.set()
        assert done.result(60) == first.completed + second.completed == 20


def test_the_flow_gives_up_on_a_service_that_stays_away(tile):
    error = tile(address := f"127.0.0.1:{free_port()}", 3, patience_s=0.3).exception(300)

    assert (error.reason, address in str(error)) == ("service_unavailable", True)


def test_a_call_that_kills_its_replicas_is_not_sent_for_ever(tile, tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MAX_LOSSES", 2)
    done = tile(address := f"127.0.0.1:{free_port()}", 1)
    for _ in range(2):
        with serving({"tiling": (doomed := Waiting(settings_in(tmp_path)))}, address):
            until(lambda doomed=doomed: doomed.started, 300)

    assert done.exception(60).reason == LOST_AT_WORK


def test_a_service_that_never_answered_is_not_waited_for_as_long(monkeypatch):
    monkeypatch.setattr("histoaudit.api.services.FIRST_ANSWER_WITHIN_S", 0.1)

    with pytest.raises(UnavailableError, match="TrainingService at 127"):
        require_remote_services(Settings(training_address=f"127.0.0.1:{free_port()}"))


def test_a_write_that_breaks_off_is_repeated_whole_but_only_for_a_patient_call(s3_settings, monkeypatch):
    blobs, failures, real = open_blobs(Settings(**s3_settings)), [AWAY] * 4, S3Blobs.put

    def put(self, key, data, size_bytes):
        if failures:
            data.read(3)
            raise failures.pop()
        real(self, key, data, size_bytes)

    monkeypatch.setattr(S3Blobs, "put", put)
    with pytest.raises(UnavailableError):
        blobs.put("key", io.BytesIO(b"all of it"), 9)
    with Call(patience_s=600).active():
        blobs.put("key", io.BytesIO(b"all of it"), 9)

    assert blobs.get("key") == b"all of it"


@pytest.mark.parametrize(("offset", "length"), [(0, 0), (5, 0), (5, 14), (0, 30), (29, 1)])
def test_a_download_goes_on_where_it_broke_off(offset, length, s3_settings, monkeypatch):
    settings, data, real = Settings(**s3_settings), bytes(range(30)), S3Place._stream
    open_blobs(settings).put("slide", io.BytesIO(data), len(data))

    def breaking(*arguments):
        yield b"".join(real(*arguments))[:7]
        raise AWAY

    monkeypatch.setattr(S3Place, "_stream", breaking)
    place = S3Place(address := f"{settings.store}/slide", settings)
    with Call(patience_s=600).active():
        assert b"".join(place.chunks(place.entry(address), offset, length)) == data[offset:][: length or None]


def test_a_worker_is_lost_only_after_unbroken_silence_that_was_witnessed(monkeypatch):
    monkeypatch.setattr(silences, "time", clock := type("Clock", (), {"monotonic": itertools.count(0, 50).__next__}))
    watch = silences.Silences(90)

    lost = [watch.lost_among({"dead": 0, "alive": sign}) for sign in range(3)]
    watch.start_over()
    lost += [watch.lost_among({"dead": 0}) for _ in range(3)]

    assert (lost, clock.monotonic()) == ([[], [], ["dead"]] * 2, 300)


def test_an_operation_looks_up_its_deployment_once_and_again_if_it_is_gone(server, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", server.api_url)
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", server.auth_string)
    server.wait_until_ready()
    runs, asked = FlowRuns(), []
    flow_id = runs._call("POST", "flows/", {"name": "histoaudit-score-slide"})["id"]

    def deploy():
        return runs._call("POST", "deployments/", {"name": "gateway", "flow_id": flow_id})["id"]

    first = deploy()
    runs._http.event_hooks["request"] = [lambda request: asked.append(request.method)]
    assert runs.deployment("ScoreSlide") == first
    runs.start("ScoreSlide", "local", "one")
    assert asked == ["GET", "POST"]
    runs._call("DELETE", f"deployments/{first}")
    deploy()
    assert runs.start("ScoreSlide", "local", "two").operation == "two"


@pytest.mark.parametrize(
    ("answer", "reason"),
    [(b"", "prefect_unavailable"), (b"HTTP/1.1 503 \r\nconnection: close\r\n\r\n", "prefect_busy")],
)
def test_only_a_prefect_that_says_so_is_busy(answer, reason, monkeypatch):
    monkeypatch.setattr("histoaudit.core.flow_runs.RETRY_STEP_S", 0)

    class Answering(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(65536)
            self.request.sendall(answer)

    with socketserver.TCPServer(("127.0.0.1", 0), Answering) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{listener.server_address[1]}/api")
        monkeypatch.setenv("no_proxy", "*")
        try:
            with pytest.raises(UnavailableError) as failure:
                FlowRuns().deployment("ScoreSlide")
        finally:
            listener.shutdown()

    assert failure.value.reason == reason
