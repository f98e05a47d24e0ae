"""What every service does around a call, seen through a small service that has each kind of call."""

import json
import logging
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc.error_details_pb2 import BadRequest, ErrorInfo
from google.rpc.status_pb2 import Status
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.core import errors, health, metrics
from histoaudit.core.calls import Call, current_call
from histoaudit.core.client import Client, open_channel
from histoaudit.core.logs import JsonFormatter
from histoaudit.core.server import serving
from histoaudit.core.statuses import CODE_BY_ERROR, MAX_MESSAGE_BYTES, error_in, error_of_call, status_of
from histoaudit.v1.tiling_pb2 import TileSlideRequest
from tests.support.servers import free_port
from tests.support.toy_services import KINDS, Toy, Waiting, send, serving_toy, settings_in, until

SECRET = "patient-Z9Q4"
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture
def log_lines():
    lines, logger = [], logging.getLogger()
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(json.loads(JsonFormatter().format(record)))
    logger.addHandler(handler)
    logging.getLogger("histoaudit").setLevel(logging.INFO)
    yield lines
    logging.getLogger("histoaudit").setLevel(logging.NOTSET)
    logger.removeHandler(handler)


def raising(error):
    def work():
        raise error

    return work


def refusal(channel, kind="Unary", **options):
    with pytest.raises(grpc.RpcError) as caught:
        send(channel, kind, **options)
    return caught.value


def queued(state):
    return next(s.value for s in metrics.QUEUE.collect()[0].samples if s.labels == {"queue": "waiting", "state": state})


def health_of(channel, service=""):
    return HealthStub(channel).Check(HealthCheckRequest(service=service), 30).status


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_has_a_standard_reason_and_field_in_every_kind_of_call(kind, tmp_path):
    with serving_toy(tmp_path, raising(errors.InputError("Too wide.", "too_large", "recipe.size_px"))) as (_, channel):
        error = refusal(channel, kind)

    status = Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    info, bad_request = ErrorInfo(), BadRequest()
    assert (status.details[0].Unpack(info), status.details[1].Unpack(bad_request)) == (True, True)
    assert (error.code(), error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, "Too wide.")
    assert (info.reason, bad_request.field_violations[0].field) == ("too_large", "recipe.size_px")


@given(st.sampled_from(list(CODE_BY_ERROR)), st.text(max_size=300), st.text(max_size=20))
def test_an_error_comes_back_as_it_was_raised(kind, message, field):
    back = error_in(Status.FromString(status_of(kind(message, "why", field), public=False).SerializeToString()))

    assert (type(back), str(back), back.reason) == (kind, message, "why")
    assert back.field == (field if issubclass(kind, errors.InputError) else "")


def test_a_long_message_in_any_script_still_arrives(tmp_path):
    with serving_toy(tmp_path, raising(errors.InputError("病" * 50_000, "why", "理" * 5000))) as (_, channel):
        found = [error_of_call(refusal(channel), "toy") for _ in range(20)]  # gRPC drops large ones at random

    assert {(each.reason, str(each)) for each in found} == {("why", "病" * (MAX_MESSAGE_BYTES // 3))}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [KeyError(SECRET), errors.StoreError(SECRET), errors.InputError(SECRET, "bad_store")])
def test_a_fault_of_the_servers_is_told_to_neither_caller_nor_log(kind, fault, tmp_path, log_lines):
    def work():
        logging.getLogger("a.library").warning("%s.svs has a bad tag", SECRET)
        raise fault

    with serving_toy(tmp_path, work) as (_, channel):
        error = refusal(channel, kind)

    assert SECRET not in f"{error.details()} {error.trailing_metadata()} {log_lines}"
    of_call = [line for line in log_lines if line["request_id"] == dict(error.trailing_metadata())["x-request-id"]]
    assert [line["event"] for line in of_call] == ["library_message", *["fault"] * (type(fault) is KeyError), "call"]
    assert of_call[-1]["code"] == error.code().name


def test_a_call_that_cannot_be_recorded_fails_without_saying_where(tmp_path, monkeypatch):
    monkeypatch.setattr(Toy, "finished", lambda *_: raising(OSError(SECRET))())
    with serving_toy(tmp_path, lambda: None) as (_, channel):
        error = refusal(channel)

    assert (error.code(), SECRET in error.details()) == (grpc.StatusCode.INTERNAL, False)


def test_a_request_id_is_passed_along_calls_unless_it_is_free_text(tmp_path, log_lines):
    inner, given_id = Waiting(settings_in(tmp_path)), str(uuid.uuid4())
    inner.release.set()
    with (
        serving({"tiling": inner}, "127.0.0.1:0") as address,
        Client({"tiling": address}) as client,
        serving_toy(tmp_path, lambda: client.call(TileSlideRequest())) as (_, channel),
    ):
        for request_id in (given_id, SECRET):
            send(channel, metadata=[("x-request-id", request_id)])

    ids = [line["request_id"] for line in log_lines if line["event"] == "call"]
    assert ids[:2] == [given_id] * 2
    assert ids[2] == ids[3] not in (given_id, SECRET)


@pytest.mark.parametrize(("timeout_s", "codes"), [(None, {"CANCELLED"}), (1.0, {"DEADLINE_EXCEEDED", "CANCELLED"})])
def test_a_cancelled_or_late_call_stops_the_work_behind_it(timeout_s, codes, tmp_path):
    inner = Waiting(settings_in(tmp_path))
    with (
        serving({"tiling": inner}, "127.0.0.1:0") as address,
        Client({"tiling": address}) as client,
        serving_toy(tmp_path, lambda: client.call(TileSlideRequest())) as (toy, channel),
    ):
        call = channel.unary_unary("/histoaudit.v1.ToyService/Unary").future(b"", timeout_s)
        until(lambda: inner.started)
        if timeout_s is None:
            call.cancel()
        until(lambda: queued("running") == 0 and toy.codes)

    assert (inner.started[0].remaining_s() is None, inner.completed) == (timeout_s is None, 0)
    assert toy.codes[0] in codes


def test_an_upload_that_breaks_off_is_recorded_as_cancelled(tmp_path, log_lines):
    more = threading.Event()

    def chunks():
        yield b"first"
        more.wait(60)

    with serving_toy(tmp_path, lambda: None) as (toy, channel):
        call = channel.stream_unary("/histoaudit.v1.ToyService/Upload").future(chunks())
        until(lambda: toy.received)
        call.cancel()
        until(lambda: toy.codes)
        more.set()

    assert toy.codes == ["CANCELLED"]
    assert "fault" not in [line["event"] for line in log_lines]


def test_a_full_queue_refuses_and_a_call_that_leaves_it_never_runs(tmp_path):
    inner, leaving = Waiting(settings_in(tmp_path, parallel_calls=1, queued_calls=1)), Call()
    with (
        ThreadPoolExecutor() as pool,
        serving({"tiling": inner}, "127.0.0.1:0") as address,
        Client({"tiling": address}) as client,
    ):
        first = pool.submit(client.call, TileSlideRequest())
        until(lambda: inner.started)
        second = pool.submit(leaving.active()(client.call), TileSlideRequest())
        until(lambda: queued("waiting") == 1)
        with pytest.raises(errors.BusyError) as full:
            client.call(TileSlideRequest())
        leaving.end()
        until(lambda: queued("waiting") == 0)
        inner.release.set()

        assert first.result(60).manifest
    assert type(second.exception()) is errors.CallCancelledError
    assert (full.value.reason, len(inner.started)) == ("queue_full", 1)


def test_a_patient_caller_outlasts_a_full_queue(tmp_path):
    inner = Waiting(settings_in(tmp_path, parallel_calls=1, queued_calls=0))
    with (
        ThreadPoolExecutor(3) as pool,
        serving({"tiling": inner}, "127.0.0.1:0") as address,
        Client({"tiling": address}) as client,
    ):
        calls = [pool.submit(client.call_when_free, TileSlideRequest()) for _ in range(3)]
        until(lambda: inner.codes.count("RESOURCE_EXHAUSTED") >= 4)
        inner.release.set()

        assert [bool(call.result(60).manifest) for call in calls] == [True] * 3
    assert inner.completed == 3


def test_a_job_that_waits_for_the_device_is_dropped_when_its_call_ends():
    from histoaudit.models.device import on_device

    release, ran, call = threading.Event(), [], Call()
    with ThreadPoolExecutor() as pool:
        pool.submit(on_device, "cpu", 1, lambda _: (ran.append("first"), release.wait(60)))
        until(lambda: ran)
        waiting = pool.submit(call.active()(on_device), "cpu", 1, lambda _: ran.append("second"))
        call.end()
        error = waiting.exception(30)
        release.set()

    assert (type(error), on_device("cpu", 1, lambda _: ran)) == (errors.CallCancelledError, ["first"])


def test_draining_finishes_the_calls_under_way_and_takes_no_more(tmp_path):
    inner = Waiting(settings_in(tmp_path))
    server = serving({"tiling": inner}, "127.0.0.1:0", grace_s=600)
    address = server.__enter__()
    with ThreadPoolExecutor() as pool, Client({"tiling": address}) as client, open_channel(address) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(watch).status == SERVING
        call = pool.submit(client.call, TileSlideRequest())
        until(lambda: inner.started)
        stopped = pool.submit(server.__exit__, None, None, None)

        assert [each.status for each in watch] == [NOT_SERVING]
        until(lambda: isinstance(pool.submit(client.check_ready).exception(), errors.UnavailableError))
        time.sleep(0.2)
        assert isinstance(pool.submit(client.call, TileSlideRequest()).exception(30), errors.UnavailableError)
        inner.release.set()
        assert call.result(60).manifest
        stopped.result(60)


def test_ready_follows_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(health, "CHECK_EVERY_S", 0)
    (tmp_path / "store").write_text("a file in the store's place")
    with serving_toy(tmp_path, lambda: None) as (_, channel):
        assert (health_of(channel), health_of(channel, "liveness")) == (NOT_SERVING, SERVING)
        (tmp_path / "store").unlink()
        assert health_of(channel, "histoaudit.v1.ToyService") == SERVING


def test_a_check_that_hangs_is_not_ready(tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(health, "CHECK_TIMEOUT_S", 0.1)
    monkeypatch.setattr(Toy, "check_ready", lambda _: release.wait(60))
    with serving_toy(tmp_path, lambda: None) as (_, channel):
        assert health_of(channel) == NOT_SERVING
        release.set()
        until(lambda: health_of(channel) == SERVING)


def test_a_service_without_its_gpu_is_not_ready(tmp_path):
    from histoaudit.api.services import serve

    names = ["training", "attribution", "segmentation", "statistics"]
    with serve(names, "127.0.0.1:0", settings_in(tmp_path, device="cuda:99")) as address:
        found = [health_of(open_channel(address), f"histoaudit.v1.{name.title()}Service") for name in names]

    assert found == [NOT_SERVING] * 3 + [SERVING]


def test_metrics_count_calls_and_hold_nothing_that_a_caller_sent(tmp_path):
    from prometheus_client.parser import text_string_to_metric_families

    listen = f"127.0.0.1:{free_port()}"
    with serving_toy(tmp_path, raising(errors.ConflictError(SECRET)), metrics_listen=listen) as (_, channel):
        refusal(channel)
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"/histoaudit.v1.ToyService/{SECRET}")(b"")
        text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{listen}/metrics").read()

    families = text_string_to_metric_families(text.decode())
    samples = {(each.name, *sorted(each.labels.values())): each.value for one in families for each in one.samples}
    assert samples["histoaudit_calls_total", "ALREADY_EXISTS", "histoaudit.v1.ToyService/Unary"] == 1
    assert samples["histoaudit_ready", "histoaudit.v1.ToyService"] == 1
    assert SECRET.encode() not in text


def test_a_cancelled_audit_stops_before_its_verdict():
    from histoaudit.statistics.audit import audit
    from histoaudit.statistics.evidence import Evidence
    from tests.support.cohorts import claim, scored_cohort

    with Call().active():
        current_call().end()
        with pytest.raises(errors.CallCancelledError):
            audit(claim(), Evidence(scored_cohort(0)))
