"""From a slide to stored, normalised tiles. One thing at a time differs from the command on a usual JPEG slide."""

import dataclasses
import io
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed import tiling_parts
from benchmarks.speed import tiling_peers as peers
from benchmarks.speed.harness import (
    A_TENTH_SLOWER,
    HISTOAUDIT,
    Row,
    Turn,
    compare,
    measure,
    peak_bytes,
    scaled_up,
    script,
    warm,
    whole_process,
)

STAGE = "Slide to stored tiles"
TARGET = 5
SMALL_SLIDES = 20
COMPARED_TILES = 40
# By the reduction. pyvips halves with other rounding, and JPEG spreads each level of difference over a block.
MAX_MEAN_LEVELS = {1: 1, 2: 3}

Tiles = dict[tuple[str, int, int], bytes]  # by the slide's stem, x and y


def _in_parquet(out: Path) -> Tiles:
    import pyarrow.parquet as pq

    rows = ((path.stem, row) for path in out.glob("*.parquet") for row in pq.read_table(path).to_pylist())
    return {(stem, row["x"], row["y"]): row["image"] for stem, row in rows}


def _in_files(out: Path) -> tuple[Tiles, dict]:
    tiles = {(path.parent.name, *map(int, path.stem.split("_"))): path.read_bytes() for path in out.glob("*/*.jpg")}
    return tiles, json.loads((out / peers.PROGRESS_FILE).read_text())


def command(paths):
    return whole_process(lambda out: [*HISTOAUDIT, "tile", *paths, "--out", out], _in_parquet)


def python(path):
    code = "import sys; from histoaudit.api import tile_slides; tile_slides([sys.argv[1]], sys.argv[2])"
    return whole_process(lambda out: [HISTOAUDIT[0], "-c", code, path, out], _in_parquet)


def peer(paths, reader="pyvips", every_nth_row=1):
    return scaled_up(whole_process(lambda out: script(peers.tile, reader, out, every_nth_row, *paths), _in_files))


def _same_tiles(ours: Tiles, theirs: Tiles, factor, every_nth_row) -> str:
    row_step_px = every_nth_row * factor * peers.TILE_PX
    assert {key for key in ours if key[2] % row_step_px == 0} == theirs.keys() != set()
    compared = sorted(theirs)[:: max(1, len(theirs) // COMPARED_TILES)]
    mine, others = (
        np.array([Image.open(io.BytesIO(each[key])) for key in compared], np.int16) for each in (ours, theirs)
    )
    gap = np.abs(mine - others).mean()
    assert gap < MAX_MEAN_LEVELS[factor], gap
    return f"Same {len(theirs):,} tiles, {gap:.2f} grey levels apart"


def _against_peer(case, paths, reader="pyvips", every_nth_row=1, factor=1, **options) -> Row:
    name = f"{reader} and torchstain" + (f", scaled from 1 row in {every_nth_row}" if every_nth_row > 1 else "")

    def agree(ours, theirs):
        return _same_tiles(ours, theirs, factor, every_nth_row)

    return compare(STAGE, case, command(paths), name, peer(paths, reader, every_nth_row), agree, **options)


def _request(path, tenant):
    from histoaudit.core.messages import to_message
    from histoaudit.core.recipes import TileRecipe
    from histoaudit.v1 import common_pb2, tiling_pb2

    recipe = to_message(TileRecipe(), common_pb2.TileRecipe)
    return tiling_pb2.TileSlideRequest(slide={"path": str(path)}, recipe=recipe, tenant=tenant)


def _new_tenants():
    """One for each turn, so that no result and no slide's digest is remembered."""
    return (f"turn-{os.getpid()}-{time.time_ns()}" for _ in itertools.count())


def in_process(path, warm_up_path, settings):
    from histoaudit.core.progress import ignore_progress
    from histoaudit.core.settings import Settings
    from histoaudit.tiling.servicer import TilingServicer

    servicer, tenants = TilingServicer(Settings(**settings, slide_roots=[str(path.parent)])), _new_tenants()

    def work(path=path):
        tenant = next(tenants)
        return settings, servicer.tile_slide(_request(path, tenant), servicer.store_of(tenant), ignore_progress).key

    work(warm_up_path)
    return work


def over_grpc(path, warm_up_path, settings, scratch):
    """A running `histoaudit serve tiling` on loopback. The memory is the server's."""
    from histoaudit.core.client import Client
    from tests.support.servers import free_port, running, wait_for

    variables = {f"HISTOAUDIT_{name.upper()}": value for name, value in settings.items()}
    variables["HISTOAUDIT_SLIDE_ROOTS"] = str(path.parent)

    @contextmanager
    def contender():
        address, log, tenants = f"127.0.0.1:{free_port()}", scratch / "tiling.log", _new_tenants()

        def turn(path=path):
            started = time.perf_counter()
            key = client.call(_request(path, next(tenants))).manifest
            return Turn(time.perf_counter() - started, peak_bytes(server.pid), (settings, key))

        with running([*HISTOAUDIT, "serve", "tiling", "--listen", address], variables, log) as server:
            wait_for(lambda: "Serving" in log.read_text(), server, log)
            with Client({"tiling": address}) as client:
                turn(warm_up_path)
                yield turn

    return contender


def _in_store(stem, settings, key) -> Tiles:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from histoaudit.core.settings import Settings
    from histoaudit.core.stages import read_manifest
    from histoaudit.core.store import Store

    store = Store.open(Settings(**settings, tenant=key.partition("/")[0]))
    pack = pq.read_table(pa.BufferReader(store.get(read_manifest(store, key, "tiling").objects["tiles"])))
    return {(stem, row["x"], row["y"]): row["image"] for row in pack.to_pylist() if row["variant"] == "tile"}


def _service_rows(path, warm_up_path, by_command: Tiles, scratch) -> Iterator[Row]:
    """The service also hashes and surveys the slide. It is compared with itself, called directly and on a folder."""
    from tests.support.servers import empty_bucket, running_minio

    def agree(*outputs):
        assert all(_in_store(path.stem, *output) == by_command for output in outputs)
        return "The command's tiles, byte for byte"

    folder = {"store": str(scratch / "store")}
    direct = warm(in_process, path, warm_up_path, folder, warm_up=False)
    with running_minio(scratch) as minio:
        for case, settings in (("gRPC, on a folder", folder), ("gRPC, on MinIO", empty_bucket(*minio))):
            served = over_grpc(path, warm_up_path, settings, scratch)
            yield compare("Tiling service", case, served, "No gRPC, on a folder", direct, agree, A_TENTH_SLOWER)


def rows(scratch: Path, held_aside=True) -> Iterator[Row]:
    from benchmarks.speed.slides import FORMATS, SMALL_TILES, USUAL_TILES, slide

    def made(kind="jpeg", tiles=USUAL_TILES, seed=0):
        return slide(kind, tiles, held_aside=held_aside, seed=seed)

    yield from tiling_parts.rows(held_aside)

    usual, small = made(), [made(tiles=SMALL_TILES, seed=seed) for seed in range(SMALL_SLIDES)]
    measure(command(small[:1]), turns=1)  # compiles the loops
    yield (first := _against_peer(f"Command, {FORMATS['jpeg'].title}", [usual], target=TARGET))
    yield _against_peer("One thread", [usual], target=TARGET, threads=1, turns=1)
    yield _against_peer(FORMATS["ycbcr"].title, [made("ycbcr")], every_nth_row=3, turns=1)
    yield _against_peer(FORMATS["jpeg2000"].title, [made("jpeg2000")], "OpenSlide", 3, turns=1)
    yield _against_peer(FORMATS["40x"].title, [made("40x")], "pyvips", 3, factor=2, turns=1)
    yield _against_peer("A small slide", small[:1])
    yield _against_peer(f"{SMALL_SLIDES} small slides", small, turns=1)
    yield _against_peer("Ten times the tissue", [made(tiles=10 * USUAL_TILES)], every_nth_row=15, turns=1)

    by_command, by_python = first.ours, measure(python(usual))
    assert by_python.output == by_command.output
    yield dataclasses.replace(
        first,
        case="Python",
        ours=by_python,
        ratio=first.peer.seconds / by_python.seconds,
        agreement="The command's tiles, byte for byte",
    )
    yield from _service_rows(usual, small[0], by_command.output, scratch)
