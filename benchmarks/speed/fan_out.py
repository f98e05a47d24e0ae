"""What a flow costs for each slide, and what a second replica gains."""

import itertools
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.speed.harness import (
    CORES,
    HISTOAUDIT,
    THREAD_VARIABLES,
    Contender,
    Row,
    Turn,
    compare,
    measure,
    peak_bytes,
    script,
    whole_process,
)

TINY_SLIDES, TILE_PX = 5000, 64
ORCHESTRATION_LIMIT_S = 0.05  # for each slide
REPLICA_SLIDES, REPLICA_SLIDE_TILES = 8, 150


def rows(scratch: Path) -> Iterator[Row]:
    yield _orchestration(scratch / "tiny")
    yield _replicas(scratch / "replicas")


def _orchestration(folder: Path) -> Row:
    """The first pass tiles too, so it overstates orchestration. A second finds all tiled, and is nothing else."""

    def run(count: int, passes: int) -> dict[str, Any]:
        study = _tiny_study(folder / str(count), count)
        contender = whole_process(
            lambda out: script(flow_over_slides, study, passes, out / "facts"),
            lambda out: json.loads((out / "facts").read_text()),
        )
        facts = measure(contender, turns=1).output
        assert facts["tiles"] == count, facts
        return facts

    few, many = run(TINY_SLIDES // 10, 2), run(TINY_SLIDES, 1)
    return Row(
        "Orchestration of one slide",
        f"A flow over {TINY_SLIDES:,} slides of one tile, with their tiling",
        len(CORES),
        Turn(many["slide_s"][0], many["tiled_bytes"]),
        "The limit",
        Turn(ORCHESTRATION_LIMIT_S, 0),
        ORCHESTRATION_LIMIT_S / many["slide_s"][0],
        1,
        f"A tenth of the slides: {few['slide_s'][0]:.3f} s each and {few['tiled_bytes'] / 1e9:.2f} GB; "
        f"{few['slide_s'][1]:.3f} s each when they are tiled already. With every slide's fingerprint and tiles "
        f"in the task's tables: {many['peak_bytes'] / 1e9:.2f} GB against {few['peak_bytes'] / 1e9:.2f}",
    )


def _tiny_study(folder: Path, count: int) -> Path:
    """Each slide has its own bytes, so that none is found in the store."""
    import numpy as np

    from histoaudit.phantom.files import write_svs
    from histoaudit.phantom.slide import make_slide
    from histoaudit.phantom.tissue import MPP, Staining

    rng = np.random.default_rng(0)
    pixels = make_slide("solid", Staining.of_a_site(rng), rng).pixels[96 : 96 + TILE_PX, 160 : 160 + TILE_PX]
    folder.mkdir(parents=True)
    write_svs(folder / "0.svs", pixels, MPP, levels=1)
    data = (folder / "0.svs").read_bytes()
    for number in range(count):
        (folder / f"{number}.svs").write_bytes(data.replace(b"SYNTHETIC", b"S%08d" % number))
    lines = (f"{number}.svs,patient-{number},{'ab'[number % 2]}\n" for number in range(count))
    (folder / "slides.csv").write_text("slide,patient,kind\n" + "".join(lines))
    (study := folder / "study.yaml").write_text(
        f"slides: slides.csv\ntiles: {{size_px: {TILE_PX}, mpp: {MPP}}}\n"
        "tasks: {kind: {label: {from: slides, column: kind, positive: a}}}\n"
    )
    return study


def flow_over_slides(study_file: str, passes: str, facts_file: str) -> None:
    """The part of the audit's flow that is done slide by slide, from the study's table to a task's tiles."""
    from histoaudit.flows.prefect_server import temporary_server

    with temporary_server() as server:
        from prefect import flow

        from histoaudit.api.services import private_socket, serve
        from histoaudit.core.client import Client
        from histoaudit.core.settings import Settings
        from histoaudit.core.store import Store
        from histoaudit.flows.dataset import build_dataset
        from histoaudit.flows.launch import connected, without_console_logs
        from histoaudit.flows.session import Session
        from histoaudit.flows.tiling_step import tile_cohort
        from histoaudit.study.loading import load_study

        study, folder = load_study(Path(study_file)), Path(study_file).parent
        settings, facts = Settings(store=str(folder / "store"), slide_roots=(str(folder),)), {"slide_s": []}

        @flow(name="slides", persist_result=False)
        def over_slides() -> None:
            cohort = tile_cohort(study, study.spec.tiles)
            facts.setdefault("tiled_bytes", peak_bytes(os.getpid()))
            assert len(cohort.survey) == len(study.slides)
            facts["tiles"] = len(build_dataset(study, cohort, "kind").tiles)

        with private_socket() as socket, serve(["tiling"], socket, settings), Client({"tiling": socket}) as client:
            session = Session(Store.open(settings), client, parallel_calls=settings.parallel_calls)
            with without_console_logs(), connected(server), session.active():
                for _ in range(int(passes)):
                    started = time.perf_counter()
                    over_slides()
                    facts["slide_s"].append((time.perf_counter() - started) / len(study.slides))
    facts["peak_bytes"] = peak_bytes(os.getpid())
    Path(facts_file).write_text(json.dumps(facts))


def _replicas(folder: Path) -> Row:
    from benchmarks.speed.slides import slide

    slides = [slide("jpeg", REPLICA_SLIDE_TILES, held_aside=True, seed=seed) for seed in range(REPLICA_SLIDES + 1)]

    def same_tiles(two: list[str], one: list[str]) -> str:
        assert two == one
        return "The same packs, byte for byte"

    return compare(
        "Tiling on two replicas",
        f"{REPLICA_SLIDES} slides of {REPLICA_SLIDE_TILES} tiles; a core for each replica",
        _tiling_replicas(folder, slides, 2),
        "One replica",
        _tiling_replicas(folder, slides, 1),
        same_tiles,
        1.7,
        threads=2,
        turns=2,
    )


def _tiling_replicas(folder: Path, slides: list[Path], count: int) -> Contender:
    """Through the flow's own fan-out, whose process shares the cores. The first slide only warms the replicas."""
    from prefect import flow

    from histoaudit.core.client import Client
    from histoaudit.core.settings import Settings
    from histoaudit.core.store import Store
    from histoaudit.flows.calls import fan_out
    from histoaudit.flows.launch import connected, without_console_logs
    from histoaudit.flows.prefect_server import temporary_server
    from histoaudit.flows.session import Session
    from histoaudit.v1.tiling_pb2 import TileSlideRequest

    @contextmanager
    def contender() -> Iterator[Callable[[], Turn]]:
        requests = [TileSlideRequest(slide={"path": str(each)}) for each in slides]
        tenants = (f"of-{count}-{number}" for number in itertools.count())
        with ExitStack() as stack:
            server = stack.enter_context(temporary_server())
            addresses = [stack.enter_context(_replica(folder, slides[0].parent, core)) for core in CORES[:count]]
            for address in addresses:
                with Client({"tiling": address}) as one:
                    one.call(TileSlideRequest(tenant=next(tenants), slide=requests[0].slide))
            client = stack.enter_context(Client({"tiling": ",".join(addresses)}))

            @flow(name="replicas", persist_result=False)
            def tile_all() -> Turn:
                started = time.perf_counter()
                packs = [each.manifest.objects["tiles"] for each in fan_out("Tiling slides", requests[1:])]
                return Turn(time.perf_counter() - started, 0, [key.partition("/")[2] for key in packs])

            def turn() -> Turn:
                store = Store.open(Settings(store=str(folder), tenant=next(tenants)))
                with without_console_logs(), connected(server), Session(store, client).active():
                    return tile_all()

            yield turn

    return contender


@contextmanager
def _replica(store: Path, slides: Path, core: int) -> Iterator[str]:
    command = ["taskset", "--cpu-list", str(core), *HISTOAUDIT, "serve", "tiling", "--listen", "127.0.0.1:0"]
    own = {
        "HISTOAUDIT_STORE": str(store),
        "HISTOAUDIT_SLIDE_ROOTS": str(slides),
        **dict.fromkeys(THREAD_VARIABLES, "1"),
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | own) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().decode().split(" on ")[1].split()[0]
        finally:
            process.terminate()
