"""Loads `histoaudit serve all` on loopback: a large upload, then one client, then many. Fails if a target is missed."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from benchmarks.large_slide import SKIN
from histoaudit.client import Gateway
from histoaudit.core.errors import BusyError, HistoauditError
from histoaudit.core.recipes import TileRecipe
from histoaudit.v1.gateway_pb2 import ScoreSlideRequest
from tests.support.gateway import TENANT, running_gateway

MODEL = "paper"
MIN_SLIDES_RATIO, MAX_MEMORY_GROWTH, MAX_STATUS_MS, MAX_UPLOAD_MB = 0.7, 0.1, 100, 300
STATUS_EVERY_S, MEMORY_EVERY_S, UPLOAD_MEMORY_EVERY_S, BUSY_WAIT_S = 0.1, 2, 0.02, 1
UPLOAD = "import sys; from histoaudit.client import Gateway; Gateway(*sys.argv[1:3], patience_s=0).upload(sys.argv[3])"

slide_numbers = itertools.count()


@dataclass
class Load:
    finished_at_s: list[float] = field(default_factory=list)
    errors: list[HistoauditError] = field(default_factory=list)
    running: dict[int, str] = field(default_factory=dict)  # each client's operation
    status_ms: list[float] = field(default_factory=list)
    memory_mb: list[float] = field(default_factory=list)


@contextmanager
def repeating(action, every_s):
    stop = threading.Event()

    def loop():
        while not stop.wait(every_s):
            action()

    with ThreadPoolExecutor(1) as pool:
        looping = pool.submit(loop)
        try:
            yield
        finally:
            stop.set()
        looping.result()


def connect(served):
    """It repeats nothing, so that every error is counted."""
    return Gateway(served.address, served.certificates.caller("score", TENANT), patience_s=0)


def memory_mb(served):
    """PSS, so that libraries which the processes share count once."""
    server, total = psutil.Process(served.process.pid), 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 1e6


def score_slides(served, client, load, until_s):
    """At least one. Each has bytes of its own after its pixels, and so a digest that nothing is cached under."""
    path = served.folder / f"client-{client}.svs"
    with connect(served) as gateway:
        while True:
            path.write_bytes(SKIN.read_bytes() + next(slide_numbers).to_bytes(8))
            try:
                operation = gateway.score_slide(ScoreSlideRequest(model=MODEL, slide=gateway.upload_slide(path)))
                load.running[client] = operation.name
                operation.fetch("heatmap.png", path.with_suffix(".png"))
                load.finished_at_s.append(time.monotonic())
            except HistoauditError as error:
                load.errors.append(error)
                time.sleep(BUSY_WAIT_S)
            if time.monotonic() >= until_s:
                return


def apply_load(served, clients, seconds):
    """Returns what was seen, and how many slides were done in time. Those under way are finished, but not counted."""
    load, until_s, turns = Load(), time.monotonic() + seconds, itertools.count()

    def ask_status():
        if names := list(load.running.values()):
            began_s = time.perf_counter()
            try:
                asker.operation(names[next(turns) % len(names)])
            except HistoauditError as error:
                load.errors.append(error)
            load.status_ms.append(1000 * (time.perf_counter() - began_s))

    with connect(served) as asker, ThreadPoolExecutor(clients) as pool:
        asker.list_models()  # connects
        work = [pool.submit(score_slides, served, client, load, until_s) for client in range(clients)]
        with (
            repeating(ask_status, STATUS_EVERY_S),
            repeating(lambda: load.memory_mb.append(memory_mb(served)), min(MEMORY_EVERY_S, seconds / 10)),
        ):
            time.sleep(seconds)
        for each in work:
            each.result()
    return load, sum(at <= until_s for at in load.finished_at_s)


def computed(served):
    """How often each stage really ran: a result from the cache writes no manifest."""
    manifests = (served.folder / "store").rglob("manifests/*.json")
    return Counter(json.loads(path.read_bytes())["stage"] for path in manifests)


def upload_peaks_mb(served, size_mb):
    """Of the gateway's process and of the client's, and what all server processes held before and after."""
    path, rng = served.folder / "large", np.random.default_rng(0)
    with path.open("wb") as file:
        file.writelines(rng.bytes(1_000_000) for _ in range(size_mb))
    before_mb, began_s = memory_mb(served), time.monotonic()
    client = subprocess.Popen(
        [sys.executable, "-c", UPLOAD, served.address, served.certificates.caller("score", TENANT), path]
    )
    processes, peaks = [psutil.Process(served.process.pid), psutil.Process(client.pid)], [0, 0]
    while client.poll() is None:
        time.sleep(UPLOAD_MEMORY_EVERY_S)
        peaks = [max(peak, each.memory_info().rss / 1e6) for peak, each in zip(peaks, processes, strict=True)]
    if client.returncode:
        sys.exit("The upload failed.")
    path.unlink()
    took = f"{size_mb} MB were uploaded in {time.monotonic() - began_s:.0f} s"
    print(f"{took}. All server processes held {before_mb:.0f} MB before, and {memory_mb(served):.0f} MB after.")
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of each of the two loads")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--upload-mb", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_gateway(Path(folder)) as served:
        served.register(MODEL, recipe=TileRecipe())
        gateway_mb, client_mb = upload_peaks_mb(served, options.upload_mb)
        score_slides(served, 0, warm_up := Load(), until_s=0)
        alone, slides_alone = apply_load(served, 1, options.seconds)
        many, slides = apply_load(served, options.clients, options.seconds)
        stages = computed(served)
    scored = sum(len(each.finished_at_s) for each in (warm_up, alone, many))
    errors = [error for each in (warm_up, alone, many) for error in each.errors]
    faults = Counter(error.reason for error in errors if not isinstance(error, BusyError))
    fifths = [np.median(part) for part in np.array_split(many.memory_mb, 5)]
    ratio, growth = slides / max(slides_alone, 1), fifths[-1] / fifths[1] - 1
    median_ms, tail_ms = np.percentile(many.status_ms, [50, 99])
    results = {
        f"{scored} slides in all: {stages['tiling']} tiled and {stages['scoring']} scored anew": (
            min(stages["tiling"], stages["scoring"]) >= scored
        ),
        f"{options.clients} clients completed {slides} slides, and one client {slides_alone}: {ratio:.0%}": (
            slides_alone > 0 and ratio >= MIN_SLIDES_RATIO
        ),
        f"{len(errors) - faults.total()} RESOURCE_EXHAUSTED; other errors: {dict(faults) or 'none'}": not faults,
        f"MB in each fifth of the time: {', '.join(f'{each:.0f}' for each in fifths)} ({growth:+.1%})": (
            growth <= MAX_MEMORY_GROWTH
        ),
        f"{len(many.status_ms)} status calls: median {median_ms:.1f} ms, 99th percentile {tail_ms:.1f} ms": (
            tail_ms < MAX_STATUS_MS
        ),
        f"Peak in the upload: gateway {gateway_mb:.0f} MB, client {client_mb:.0f} MB": (
            max(gateway_mb, client_mb) < MAX_UPLOAD_MB
        ),
    }
    for line, is_met in results.items():
        print("met   " if is_met else "MISSED", line)
    if not all(results.values()):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
