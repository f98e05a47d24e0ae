"""From a slide to its score: through Python, the command and the gateway."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.speed import network_peers as peers
from benchmarks.speed.harness import (
    A_TENTH_SLOWER,
    CORES,
    HISTOAUDIT,
    Row,
    Turn,
    compare,
    measure,
    on_cores,
    peak_bytes,
    scaled_up,
    script,
    warm,
    whole_process,
)
from benchmarks.speed.networks import NETWORKS, TILES, WARM_UP_TILES, Network, tiles_of, write_network
from benchmarks.speed.tiling_peers import PROGRESS_FILE, TILE_PX

STAGE, PEER = "Slide to score", "OpenSlide, torchstain and eager torch"
MAX_SLIDE_GAP_IN_SD = 0.1  # root mean square; the two normalisations differ by a grey level here and there


def _in_parquet(source) -> np.ndarray:
    import pandas as pd

    return pd.read_parquet(source)[["x", "y", "score"]].to_numpy()


def _in_folder(out) -> np.ndarray:
    return _in_parquet(next(Path(out).glob("*.parquet")))


def our_predict(environment, model, path, small_path):
    """Each turn loads the model, and writes the heatmap and all the other files."""
    from histoaudit.api import predict

    os.environ.update(environment)

    def work(path=path):
        with tempfile.TemporaryDirectory() as out:
            predict([path], out, model=model)
            return _in_folder(out)

    work(small_path)
    return work


def through_gateway(served, model, path, small_path):
    """From the upload to the fetched scores, with mutual TLS. Deleting the slide makes each turn compute it again."""
    import io

    from histoaudit.v1 import gateway_pb2 as pb

    caller = served.caller("administer")

    def turn(path=path):
        started = time.perf_counter()
        caller.result(operation := caller.score(file := caller.upload(path, path.name), model=model))
        scores = _in_parquet(io.BytesIO(caller.fetch(operation, "tiles.parquet")))
        seconds = time.perf_counter() - started
        caller.stub.DeleteSlide(pb.DeleteSlideRequest(slide=pb.Slide(files=[file])))
        processes = [server := psutil.Process(served.process.pid), *server.children(recursive=True)]
        return Turn(seconds, sum(peak_bytes(each.pid) for each in processes), scores)

    @contextmanager
    def contender():
        turn(small_path)
        yield turn

    return contender


def _same_slide(*outputs) -> str:
    ours, theirs = (np.array(sorted(each.tolist())) for each in outputs)
    assert np.array_equal(ours[:, :2], theirs[:, :2])
    gap = np.sqrt(np.mean((ours[:, 2] - theirs[:, 2]) ** 2)) / theirs[:, 2].std()
    assert gap < MAX_SLIDE_GAP_IN_SD, gap
    return f"Same {len(ours)} tiles, scores {gap:.3f} SD apart"


def _in_python(network: Network, weights, environment, path, small_path) -> Row:
    ours = warm(our_predict, environment, network.name, path, small_path, warm_up=False)
    peer = warm(peers.warmed_slide_scorer, network.torchvision_name, weights, path, small_path, warm_up=False)
    case = f"{network.title}, Python, after start-up"
    return compare(STAGE, case, ours, PEER, peer, _same_slide, network.target_of_slide)


def _by_command(network: Network, weights, environment, path, case, turns, target=None, every_nth_row=1) -> Row:
    def read_peer(out):
        return np.load(out / peers.SCORES_FILE), json.loads((out / PROGRESS_FILE).read_text())

    def agree(ours, theirs):
        return _same_slide(ours[ours[:, 1] % (every_nth_row * TILE_PX) == 0], theirs)

    ours = whole_process(
        lambda out: [*HISTOAUDIT, "predict", path, "--model", network.name, "--out", out],
        _in_folder,
        lambda _: environment,
    )
    theirs = network.torchvision_name, weights, path, every_nth_row
    peer = scaled_up(whole_process(lambda out: script(peers.score_slide, *theirs, out), read_peer))
    name = PEER + (f", scaled from 1 row in {every_nth_row}" if every_nth_row > 1 else "")
    return compare(STAGE, f"{network.title}, {case}", ours, name, peer, agree, target, turns=turns)


@contextmanager
def _serving(served) -> Iterator[None]:
    try:
        with on_cores(len(CORES)):
            served.start()
        yield
    finally:
        served.stop()


def _beside(stage: str, case: str, ours: Turn, peer_name: str, peer: Turn, target: float) -> Row:
    """Of turns that were taken apart."""
    ratio = peer.seconds / ours.seconds
    return Row(stage, case, len(CORES), ours, peer_name, peer, ratio, target, _same_slide(ours.output, peer.output))


def rows(scratch: Path, held_aside=True) -> Iterator[Row]:
    """The quickest network shows most of what lies around it, so it has the further rows."""
    from benchmarks.speed.slides import SMALL_TILES, USUAL_TILES, slide
    from histoaudit.core.recipes import TileRecipe
    from tests.support.gateway import TENANT, Gateway
    from tests.support.servers import empty_bucket, running_minio

    path, warm_up, small, usual, large = (
        slide(tiles=count, held_aside=held_aside)
        for count in (TILES, WARM_UP_TILES, SMALL_TILES, USUAL_TILES, 10 * TILES)
    )
    (quick, slow), tiles, served = NETWORKS, tiles_of(path, scratch, TILES), Gateway(scratch, {})
    environment = {"HISTOAUDIT_STORE": served.env["HISTOAUDIT_STORE"], "HISTOAUDIT_TENANT": TENANT}
    weights = {network: scratch / f"{network.name}.safetensors" for network in NETWORKS}
    modules = {network: write_network(network, tiles, weights[network]) for network in NETWORKS}
    for network, module in modules.items():
        served.register(network.name, recipe=TileRecipe(), network=(network.name, module))

    job = quick, weights[quick], environment
    yield _by_command(*job, path, "command", 3, quick.target_of_slide)
    yield _by_command(slow, weights[slow], environment, path, "command", 1, slow.target_of_slide)
    yield _by_command(*job, small, "command, a small slide", 3)
    yield _by_command(*job, large, "command, ten times the tissue", 1, every_nth_row=8)
    yield (in_python := _in_python(*job, path, warm_up))

    def on_the_usual_slide(gateway, store: str) -> Row:
        turn = measure(through_gateway(gateway, quick.name, usual, warm_up), turns=1)
        case = f"{quick.title}, the usual slide, on {store}, one turn"
        return _beside("The gateway", case, turn, "Python", direct, A_TENTH_SLOWER)

    direct = measure(warm(our_predict, environment, quick.name, usual, warm_up, warm_up=False), turns=1)
    with _serving(served):
        turn = measure(through_gateway(served, quick.name, path, warm_up))
        case = in_python.case.replace("Python", "gateway")
        yield _beside(STAGE, case, turn, PEER, in_python.peer, quick.target_of_slide)
        yield on_the_usual_slide(served, "a folder")
    (folder := scratch / "minio").mkdir()
    with running_minio(folder) as minio:
        served = Gateway(folder, {f"HISTOAUDIT_{name.upper()}": value for name, value in empty_bucket(*minio).items()})
        served.register(quick.name, recipe=TileRecipe(), network=(quick.name, modules[quick]))
        with _serving(served):
            yield on_the_usual_slide(served, "MinIO")
