"""A command or a worker that is stopped in the middle of a study."""

import functools
import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from benchmarks.chaos.study import write_study
from histoaudit.flows.prefect_server import private_server
from tests.support.cohorts import edit_study
from tests.support.needs import HISTOAUDIT, histoaudit
from tests.support.prefect_api import PrefectApi
from tests.support.servers import running, wait_for
from tests.support.toy_services import until

OFTEN = {"HISTOAUDIT_CHECKPOINT_S": "0"}


@contextmanager
def in_mid_training(study, folder):
    """Yields `histoaudit run`, in a process group of its own as under a shell. Its children must end with it."""
    (temporary := folder / "tmp").mkdir()
    with (log := folder / "log").open("w") as output:
        command, env = (
            [HISTOAUDIT, "run", study, "--out", folder / "out"],
            os.environ | OFTEN | {"TMPDIR": str(temporary)},
        )
        # A suite that runs in the background would hand down its deafness to Ctrl-C.
        hearing = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(command, env=env, stdout=output, stderr=output, process_group=0, preexec_fn=hearing)
    try:
        wait_for(lambda: list(folder.glob("out/store/local/checkpoints/[!.]*")), process, log, 600)
        children = psutil.Process(process.pid).children(recursive=True)
        assert children
        yield process
        until(lambda: not any(map(is_alive, children)))
    finally:
        process.kill()
        process.wait()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ctrl_c_stops_the_training_and_leaves_no_process_or_temporary_file(tmp_path):
    study = edit_study(write_study(tmp_path / "study"), training={"epochs": 1000, "batch_size": 16})

    with in_mid_training(study, tmp_path) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130

    assert "Traceback" not in (tmp_path / "log").read_text()
    assert not list(tmp_path.glob("tmp/histoaudit*"))


@pytest.mark.slow
def test_a_killed_run_resumes_with_the_same_command_and_the_same_numbers(tmp_path):
    study = write_study(tmp_path / "study")
    with in_mid_training(study, tmp_path) as process:
        process.kill()
    assert not (tmp_path / "out/audit.json").exists()

    resumed, whole = (histoaudit("run", study, "--out", tmp_path / name) for name in ("out", "whole"))

    assert (resumed.returncode, whole.returncode) == (0, 0), resumed.stderr + whole.stderr
    reused = [int(re.search(r"reused (\d+)", each.stdout)[1]) for each in (resumed, whole)]
    assert reused[0] >= reused[1] + 16  # the slides
    for name in ("audit.json", "scores.parquet", "report.html"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name


@pytest.mark.slow
def test_a_frozen_workers_study_goes_to_another_and_the_first_lets_go_when_it_wakes(tmp_path):
    write_study(tmp_path / "archive/local/studies/small")
    env = {"HISTOAUDIT_STORE": str(tmp_path / "store"), "HISTOAUDIT_ARCHIVE": str(tmp_path / "archive")}
    env |= {"HISTOAUDIT_WORKER_LOST_S": "10", **OFTEN}
    logs = [tmp_path / f"worker-{number}.log" for number in range(2)]

    def logged(log, event):
        lines = [json.loads(line) for line in log.read_text().splitlines(True) if line.endswith("}\n")]
        return [line for line in lines if line["event"] == event]

    with ExitStack() as stack:
        (prefect := stack.enter_context(private_server(tmp_path))).wait_until_ready()
        env |= {"PREFECT_API_URL": prefect.api_url, "PREFECT_API_AUTH_STRING": prefect.auth_string}
        command = [HISTOAUDIT, "serve", "worker", "--listen", "127.0.0.1:0"]
        workers = {log: stack.enter_context(running(command, env, log)) for log in logs}
        for log, worker in workers.items():
            wait_for(lambda log=log: "Serving worker" in log.read_text(), worker, log, 600)
        run = (api := PrefectApi(prefect.api_url, prefect.auth_string)).start_study("small", "local")
        until(lambda: list(tmp_path.glob("store/local/checkpoints/[!.]*")), 600)
        second, first = sorted(logs, key=lambda log: len(logged(log, "operation_taken")))

        workers[first].send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: logged(second, "call"), workers[second], second)
        finally:
            workers[first].send_signal(signal.SIGCONT)

        assert api.ended(run)["type"] == "COMPLETED"
        assert len(api.artifacts(run)) == 1
        until(lambda: logged(second, "operation"))
    assert [[line["state"] for line in logged(log, "operation")] for log in (first, second)] == [
        ["LEFT"],
        ["SUCCEEDED"],
    ]
