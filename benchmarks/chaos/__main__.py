"""Runs a study while each service, the worker and the store are killed, and compares it with an undisturbed run."""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.chaos.cluster import Cluster, running_cluster
from benchmarks.chaos.faults import Fault, draw_faults
from benchmarks.chaos.study import write_study
from histoaudit.core.settings import SERVICES

LOOK_EVERY_S, ASK_PREFECT_EVERY_S = 0.03, 1.0
RUN_WITHIN_S = 600
RECOVERIES = ("worker_lost", "training_resumed")


def run_study(cluster: Cluster, faults: list[Fault]) -> tuple[str, float, dict[str, bytes]]:
    """Its flow run's last state, its seconds, and its files."""
    run, started = cluster.start_afresh(), time.monotonic()
    state, seconds, asked_at = {"type": "SCHEDULED"}, 0.0, started
    while (is_on := state["type"] in ("SCHEDULED", "PENDING", "RUNNING")) or not all(each.is_over for each in faults):
        time.sleep(LOOK_EVERY_S)
        for fault in faults:
            fault.advance(cluster, not is_on)
        if is_on and time.monotonic() - asked_at > ASK_PREFECT_EVERY_S:
            state, asked_at = cluster.prefect.state(run), time.monotonic()
            if (seconds := asked_at - started) > RUN_WITHIN_S:
                for process in (each for name in (*SERVICES, "worker") for each in cluster.processes[name]):
                    process.log_stacks()
                time.sleep(1)
                raise TimeoutError(f"The study is still {state['type']} after {seconds:.0f} s. The logs say where.")
    return " ".join(filter(None, (state["type"], state["message"]))), seconds, cluster.results(run)


def count_equal_runs(cluster: Cluster, seeds: range) -> int:
    state, seconds, expected = run_study(cluster, [])
    call_seconds = {name: [call["seconds"] for call in cluster.finished_calls(name)] for name in SERVICES}
    calls = ", ".join(f"{name} {len(each)}" for name, each in call_seconds.items())
    print(f"Undisturbed: {state} in {seconds:.0f} s, with {len(expected)} files. Calls: {calls}.", flush=True)
    if not ({"audit.json", "scores.parquet"} <= expected.keys() and all(call_seconds.values())):
        raise RuntimeError("The undisturbed run gave no result, or left a service out.")
    equal, hits = 0, []
    for seed in seeds:
        faults = draw_faults(random.Random(seed), call_seconds)
        state, seconds, found = run_study(cluster, faults)
        unlike = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
        equal += state.startswith("COMPLETED") and not unlike
        hits += [each.hit_work for each in faults]
        events = Counter(event["event"] for process in cluster.each_process() for event in process.events())
        verdict = f"DIFFERENT: {', '.join(unlike)}" if unlike else "Every file is the same, byte for byte"
        print(f"\nSeed {seed}: {state} in {seconds:.0f} s. {verdict}.")
        print(f"  Killed: {'; '.join(each.told for each in faults)}.")
        print(f"  Logged: {', '.join(f'{name} {events[name]}' for name in RECOVERIES)}.", flush=True)
    print(f"\n{equal} of {len(seeds)} runs equal the undisturbed one. {sum(hits)} of {len(hits)} kills hit work.")
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1, help="Of the first run; each further run takes the next.")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the servers are stopped
    folder = Path(tempfile.mkdtemp(prefix="histoaudit-chaos-"))
    print(f"Logs are in {folder}, which stays if a run fails.", flush=True)
    with running_cluster(folder) as cluster:
        cluster.put_study(write_study(folder / "study").parent)
        equal = count_equal_runs(cluster, range(options.seed, options.seed + options.runs))
    if equal < options.runs:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
