"""Operations wait, are cancelled and are listed."""

from contextlib import contextmanager

import numpy as np
import pytest
from google.longrunning import operations_pb2 as lro

from histoaudit.core.errors import CallCancelledError
from histoaudit.v1 import gateway_pb2 as pb
from tests.gateway.one_machine.support import UNFINISHED, child, flow_runs, metadata, new_slide, until_step
from tests.support.gateway import RECIPE, refused
from tests.support.slides import skin


def long_slide(folder):
    """Over 4,000 tiles."""
    return new_slide(folder, np.tile(skin(), (8, 8, 1)), RECIPE.mpp)


@contextmanager
def worker_paused(gateway):
    (worker := child(gateway, "worker")).suspend()
    try:
        yield
    finally:
        worker.resume()


def test_the_queue_is_bounded_and_a_waiting_operation_can_be_cancelled(gateway, scorer, admin, tmp_path):
    slide = scorer.upload(new_slide(tmp_path))
    with worker_paused(gateway):
        waiting = [scorer.score(slide, request_id=f"wait {number}") for number in range(UNFINISHED)]
        with refused("RESOURCE_EXHAUSTED", "too_many_operations"):
            scorer.score(slide)
        with refused("FAILED_PRECONDITION", "slide_in_use"):
            admin.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[slide])))
        assert scorer.score(slide, request_id="wait 0") == waiting[0]
        for each in waiting:
            scorer.operations.CancelOperation(lro.CancelOperationRequest(name=each.name))
        states = [metadata(scorer.get(each)).state for each in waiting]

    assert metadata(waiting[0]).state == pb.OPERATION_STATE_QUEUED
    assert states == [pb.OPERATION_STATE_CANCELLED] * UNFINISHED
    assert not gateway.store().keys(f"slides/{slide.sha256}/manifests")


def test_cancelling_stops_the_scoring(gateway, scorer, tmp_path):
    slide = scorer.upload(long_slide(tmp_path))
    until_step(scorer, operation := scorer.score(slide), "Scoring tiles")

    scorer.operations.CancelOperation(lro.CancelOperationRequest(name=operation.name))

    with pytest.raises(CallCancelledError):
        scorer.result(operation)
    scorer.result(scorer.score(scorer.upload(new_slide(tmp_path))))  # behind it on the device, had it gone on
    assert len(gateway.store().keys(f"slides/{slide.sha256}/manifests")) == 1  # tiling's
    assert flow_runs(gateway, operation) == ["CANCELLED"]


def test_pages_of_operations_hold_each_once(admin):
    names, token = [], ""
    while not names or token:
        page = admin.operations.ListOperations(lro.ListOperationsRequest(page_size=2, page_token=token))
        names, token = [*names, *(each.name for each in page.operations)], page.next_page_token

    assert names == [each.name for each in admin.operations.ListOperations(lro.ListOperationsRequest()).operations]
    assert len(set(names)) == len(names) > 2
