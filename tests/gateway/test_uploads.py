"""The gateway alone, on its owner's socket. Uploads need no Prefect."""

import hashlib
import random
import threading
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from histoaudit.api.services import private_socket, serve_gateway
from histoaudit.core.client import open_channel
from histoaudit.core.errors import InputError
from histoaudit.core.gateway_messages import require_relative
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.core.uploads import PART_BYTES, read_upload
from histoaudit.v1 import gateway_pb2 as pb
from tests.support.gateway import Caller, refused, upload_messages
from tests.support.servers import free_port

DATA = random.Random(0).randbytes(2 * PART_BYTES + 12345)
SHA256 = hashlib.sha256(DATA).hexdigest()


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")
    return Settings(store=str(tmp_path / "store"))


@pytest.fixture
def caller(own):
    with private_socket() as socket, serve_gateway(socket, own), open_channel(socket) as channel:
        yield Caller(channel)


def status(caller, sha256=SHA256):
    return caller.stub.GetUpload(pb.GetUploadRequest(sha256=sha256)).upload


def test_an_upload_that_broke_off_goes_on_at_another_replica(caller, own):
    broken_off = threading.Event()

    def stalling():
        yield from upload_messages(DATA, SHA256, end=PART_BYTES + 999)
        broken_off.wait()

    call = caller.stub.UploadFile.future(stalling())
    while not status(caller).stored_bytes:
        assert not call.done()
        time.sleep(0.02)
    call.cancel()
    broken_off.set()

    with private_socket() as socket, serve_gateway(socket, own), open_channel(socket) as channel:
        before = status(other := Caller(channel))
        after = other.stub.UploadFile(upload_messages(DATA, SHA256, before.stored_bytes)).upload

    assert (before.stored_bytes, before.complete) == (PART_BYTES, False)
    assert (after.stored_bytes, after.complete) == (len(DATA), True)
    assert b"".join(read_upload(Store.open(own), SHA256)) == DATA


def test_any_range_of_an_upload_reads_as_in_the_file(caller, own):
    caller.upload(DATA)
    near_an_edge = st.builds(lambda part, off: max(part * PART_BYTES + off, 0), st.integers(0, 2), st.integers(-2, 2))

    @settings(max_examples=25)
    @given(near_an_edge, near_an_edge | st.integers(0, len(DATA)))
    def reads(offset, length):
        read = b"".join(read_upload(Store.open(own), SHA256, offset, length))
        assert hashlib.sha256(read).digest() == hashlib.sha256(DATA[offset:][: length or None]).digest()

    reads()


@pytest.mark.parametrize("size_bytes", [0, 1, PART_BYTES])
def test_files_at_the_edges_of_a_part_are_stored_whole(caller, own, size_bytes):
    file = caller.upload(DATA[:size_bytes])

    assert b"".join(read_upload(Store.open(own), file.sha256)) == DATA[:size_bytes]


def test_a_flipped_bit_in_an_earlier_stream_is_found_and_leaves_nothing(caller, own):
    damaged = bytes([DATA[0] ^ 1]) + DATA[1:]
    assert not caller.stub.UploadFile(upload_messages(damaged, SHA256, end=PART_BYTES)).upload.complete

    with refused("INVALID_ARGUMENT", "checksum_mismatch", "sha256"):
        caller.stub.UploadFile(upload_messages(DATA, SHA256, PART_BYTES))

    assert Store.open(own).keys("slides") == []
    assert caller.upload(DATA).sha256 == SHA256


@pytest.mark.parametrize(
    ("fields", "code", "reason", "field"),
    [
        ({"sha256": "../x"}, "INVALID_ARGUMENT", "invalid_value", "sha256"),
        ({"size_bytes": 1 << 50}, "INVALID_ARGUMENT", "too_large", "size_bytes"),
        ({"size_bytes": 1, "data": b"ab"}, "INVALID_ARGUMENT", "invalid_value", "size_bytes"),
        ({"size_bytes": len(DATA), "offset_bytes": PART_BYTES}, "FAILED_PRECONDITION", "wrong_offset", "offset_bytes"),
    ],
)
def test_a_bad_upload_is_refused_with_its_field(caller, fields, code, reason, field):
    with refused(code, reason, field):
        caller.stub.UploadFile(iter([pb.UploadFileRequest(**{"sha256": SHA256} | fields)]))


def test_a_slides_index_cannot_name_files_outside_its_folder(caller):
    with refused("INVALID_ARGUMENT", "path_not_allowed"):
        caller.upload(b"[Virtual Microscope Specimen]\nImageFile=../../other/scan.jpg\n")


@given(st.lists(st.sampled_from(["a", ".", "..", "/", "\\", "s3:", "\0", "é"]), max_size=8).map("".join))
def test_a_name_that_is_taken_stays_in_its_folder(tmp_path_factory, name):
    folder = tmp_path_factory.getbasetemp().resolve()
    try:
        require_relative(name)
    except InputError:
        return
    assert folder in (folder / name).resolve().parents
    assert "://" not in name


def test_without_prefect_it_is_not_ready_and_says_to_try_again(own):
    with private_socket() as socket, serve_gateway(socket, own), open_channel(socket) as channel:
        caller, health = Caller(channel), health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        table = caller.upload(b"patient,label,score\n")
        with refused("UNAVAILABLE", "prefect_unavailable"):
            caller.stub.AuditTable(pb.AuditTableRequest(table=table, patient="patient", label="label", score="score"))

    assert health.status == health.NOT_SERVING
    assert Store.open(own).keys("started") == []


def test_on_a_port_without_tls_only_health_is_answered(own):
    with serve_gateway("127.0.0.1:0", own) as address, grpc.insecure_channel(address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service="liveness"))
        with refused("UNAUTHENTICATED", "no_certificate"):
            Caller(channel).stub.ListModels(pb.ListModelsRequest())

    assert health.status == health.SERVING
