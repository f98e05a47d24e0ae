"""As in a cluster: two gateways and a worker of their own, on S3 and a Prefect server."""

import hashlib

import httpx
import pytest

from histoaudit.core.client import open_channel
from histoaudit.core.errors import CallCancelledError
from histoaudit.core.uploads import PART_BYTES
from histoaudit.v1 import gateway_pb2 as pb
from tests.support.gateway import TENANT, Caller, running_gateway, upload_messages
from tests.support.needs import shared
from tests.support.servers import services


@pytest.mark.slow
def test_each_step_can_go_to_another_replica(s3_settings, prefect_server, tmp_path):
    env = {f"HISTOAUDIT_{name.upper()}": value for name, value in s3_settings.items()}
    data = shared("slides/CMU-1-Small-Region.svs").read_bytes() + bytes(PART_BYTES)
    slide = pb.File(sha256=hashlib.sha256(data).hexdigest())

    with (
        running_gateway(tmp_path, env | {"PREFECT_API_URL": prefect_server}, "gateway") as first,
        services(["gateway"], first.env, tmp_path) as second,
        open_channel(second["gateway"], first.certificates.caller("administer", TENANT)) as channel,
    ):
        one, other, before = first.caller("administer"), Caller(channel), first.store().keys("objects")
        one.stub.UploadFile(upload_messages(data, slide.sha256, end=PART_BYTES))
        other.stub.UploadFile(upload_messages(data, slide.sha256, PART_BYTES))
        with services(["worker"], first.env, tmp_path):
            operation = one.score(slide, request_id="a")
            first.stop()
            scored = other.result(other.score(slide, request_id="a"))
        assert scored.tiles > 10
        assert other.fetch(operation, "heatmap.png").startswith(b"\x89PNG")

        other.get(waiting := other.score(slide)).metadata.Unpack(metadata := pb.OperationMetadata())
        httpx.post(f"{prefect_server}/flow_runs/{metadata.flow_run}/set_state", json={"state": {"type": "CANCELLED"}})
        with pytest.raises(CallCancelledError):
            other.result(waiting)
        deleted = other.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide])))

    assert set(deleted.deleted_operations) == {operation.name, waiting.name}
    assert [first.store().keys(each) for each in ("slides", "operations", "started", "objects")] == [[], [], [], before]
    assert httpx.post(f"{prefect_server}/flow_runs/count", json={}).json() == 0
