"""Operations outlive the server and its worker."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from google.longrunning import operations_pb2 as lro

from tests.gateway.one_machine.support import child, flow_runs, new_slide, until_step
from tests.support.gateway import RECIPE, refused
from tests.support.slides import skin


def test_twenty_calls_make_one_operation_that_outlives_a_kill_in_mid_work(gateway, scorer, tmp_path):
    slide = scorer.upload(new_slide(tmp_path, np.tile(skin(), (3, 3, 1)), RECIPE.mpp))
    with ThreadPoolExecutor(20) as pool:
        started = list(pool.map(lambda _: scorer.score(slide, request_id="twenty"), range(20)))
    with refused("ALREADY_EXISTS", "request_id_reused", "request_id"):
        scorer.score(slide, request_id="twenty", slide_mpp=1.0)
    until_step(scorer, started[0], "Scoring tiles")
    children = psutil.Process(gateway.process.pid).children()

    gateway.process.kill()
    gateway.stop()
    psutil.wait_procs(children, 3)
    assert flow_runs(gateway, started[0]) == ["RUNNING"]
    gateway.start()

    assert len({each.name for each in started}) == 1
    assert not [each for each in children if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    scorer = gateway.caller("score")
    assert scorer.score(slide, request_id="twenty").name == started[0].name
    assert scorer.result(started[0]).tiles > 500
    assert len(flow_runs(gateway, started[0])) == 1


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_sigterm_returns_work_to_the_queue(gateway, scorer, tmp_path):
    child(gateway, "worker").kill()
    operation = scorer.score(scorer.upload(new_slide(tmp_path, np.tile(skin(), (14, 14, 1)), RECIPE.mpp)))
    until_step(scorer, operation, "Scoring tiles")

    gateway.stop()

    assert gateway.process.returncode == 0
    assert flow_runs(gateway, operation) == ["SCHEDULED"]
    gateway.start()
    until_step(gateway.caller("score"), operation, "Scoring tiles")
    gateway.caller("score").operations.CancelOperation(lro.CancelOperationRequest(name=operation.name))
