"""Which replica a call goes to."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from histoaudit.core import client as client_module
from histoaudit.core import replicas
from histoaudit.core.client import LOST_AT_WORK, Client
from histoaudit.core.errors import InputError, UnavailableError
from histoaudit.core.server import serving
from histoaudit.v1.tiling_pb2 import TileSlideRequest
from tests.support.certificates import Certificates
from tests.support.servers import free_port
from tests.support.toy_services import Waiting, settings_in, until


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.pool = folder, self.enter_context(ThreadPoolExecutor(16))

    def replica(self, listen="127.0.0.1:0", **settings):
        served = Waiting(settings_in(self.folder, **settings))
        served.server = self.enter_context(ExitStack())
        served.address = served.server.enter_context(serving({"tiling": served}, listen))
        return served

    def client(self, *addresses, tls_dir=None):
        return self.enter_context(Client({"tiling": ",".join(addresses)}, tls_dir))

    def start(self, client):
        return self.pool.submit(client.call, TileSlideRequest())


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr(client_module, "TURN_WAIT_MS", 50)
    with Lab(tmp_path) as opened:
        yield opened


@pytest.fixture
def names(monkeypatch):
    """Stands in for the name server, which gRPC's own code is never asked about."""
    known = {}

    def look_up(host, port, **_):
        if not known.get(host):
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ip, port)) for ip in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(replicas, "LOOK_UP_EVERY_S", 0)
    return known


def test_calls_spread_evenly_and_a_dead_replica_is_passed_over(lab):
    served = [lab.replica() for _ in range(3)]
    client = lab.client(f"127.0.0.1:{free_port()}", *(each.address for each in served))

    for count in range(1, 7):
        lab.start(client)
        until(lambda count=count: sum(len(each.started) for each in served) == count)

    assert [len(each.started) for each in served] == [2, 2, 2]
    client.check_ready()


def test_a_replica_that_works_for_another_caller_is_passed_over(lab):
    busy, idle = lab.replica(), lab.replica()
    lab.start(lab.client(busy.address))
    until(lambda: busy.started)
    idle.release.set()
    client = lab.client(busy.address, idle.address)

    for _ in range(20):
        lab.start(client).result(60)

    assert (len(busy.started), idle.completed) == (1, 20)


@pytest.mark.parametrize("freed", [0, 1])
def test_a_call_that_waits_goes_to_whichever_replica_is_free_first(lab, freed):
    served = [lab.replica(parallel_calls=1) for _ in range(2)]
    client = lab.client(*(each.address for each in served))
    calls = [lab.start(client) for _ in range(5)]
    until(lambda: all(each.started for each in served))

    served[freed].release.set()

    until(lambda: sum(call.done() for call in calls) == 4)
    assert (served[freed].completed, len(served[1 - freed].started)) == (4, 1)


@pytest.mark.parametrize("queued_calls", [0, 1])
def test_a_long_wait_for_a_turn_or_for_room_is_logged(lab, monkeypatch, caplog, queued_calls):
    monkeypatch.setattr(client_module, "LOG_WAIT_EVERY_S", 0.1)
    caplog.set_level("INFO", "histoaudit")
    served = [lab.replica(parallel_calls=1, queued_calls=queued_calls) for _ in range(2)]
    client = lab.client(*(each.address for each in served))
    calls = [lab.pool.submit(client.call_when_free, TileSlideRequest()) for _ in range(3)]

    until(lambda: caplog.text.count("replicas_busy {'method': 'TileSlide'") > 1)

    for each in served:
        each.release.set()
    assert all(call.result(60).manifest for call in calls)


def test_a_replica_that_stops_at_work_is_told_from_one_that_is_away(lab):
    served = lab.replica()
    call = lab.start(client := lab.client(served.address, f"127.0.0.1:{free_port()}"))
    until(lambda: served.started)

    served.server.close()

    assert call.exception(60).reason == LOST_AT_WORK
    assert lab.start(client).exception(60).reason == "service_unavailable"


def test_replicas_of_a_name_come_and_go_and_must_hold_its_certificate(lab, names, tmp_path):
    issued, port = Certificates(tmp_path), free_port()
    issued.authority.issue_service(named := tmp_path / "named", ["tiling.test"])
    first, second = (lab.replica(f"127.0.0.{n}:{port}", tls_dir=named, parallel_calls=1) for n in (2, 3))
    impostor = lab.replica(f"127.0.0.1:{port}", tls_dir=issued.service)  # certified for its address only
    client = lab.client(f"tiling.test:{port}", tls_dir=named)
    with pytest.raises(UnavailableError, match="no server has that name"):
        client.call(TileSlideRequest())

    names["tiling.test"] = ["127.0.0.1", "127.0.0.2"]
    early, late = lab.start(client), lab.start(client)
    until(lambda: first.started and first.codes)
    names["tiling.test"] = ["127.0.0.1", "127.0.0.3"]
    until(lambda: second.started)
    del names["tiling.test"]
    first.release.set()
    second.release.set()

    assert all(call.result(60).manifest for call in (early, late, lab.start(client)))
    assert (first.completed, second.completed, impostor.codes) == (1, 2, [])


@pytest.mark.parametrize("listed", ["127.0.0.1:1,example.invalid:1", "127.0.0.1:1,", "127.0.0.1:1;127.0.0.1:2"])
def test_every_listed_address_must_be_safe_and_well_formed(listed):
    with pytest.raises(InputError, match=r"not a loopback|not HOST:PORT"):
        Client({"tiling": listed})
