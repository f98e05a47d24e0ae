"""The networks alone, Guided Grad-CAM, and a slide to its score."""

import dataclasses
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
    CORES,
    HISTOAUDIT,
    Row,
    Turn,
    compare,
    measure,
    on_cores,
    peak_bytes,
    script,
    warm,
    whole_process,
)

SLIDE_TILES, WARM_UP_TILES = 200, 4
PEER = "OpenSlide, torchstain and eager torch"
MAX_GAP_IN_SD = 1e-3  # on the same pixels
MAX_SLIDE_GAP_IN_SD = 0.1  # root mean square; the two normalisations differ by a grey level here and there
MAX_RELATIVE_L2 = 2e-3
SALIENCY_TARGET = 1.75


@dataclasses.dataclass(frozen=True)
class Network:
    title: str
    name: str
    torchvision_name: str
    tiles_alone: int  # of 512 px
    target_alone: float
    target_of_slide: float
    slide_turns: int


NETWORKS = (
    Network("ShuffleNet", "shufflenet_v2", "shufflenet_v2_x1_0", 24, 2.2, 3, 3),
    Network("ResNet-18", "resnet18", "resnet18", 8, 1.4, 1.5, 1),
)


def _our_pass(weights, tiles, function_of):
    import safetensors.torch
    import torch

    from histoaudit.models.device import on_device
    from histoaudit.models.networks import Scorer
    from histoaudit.models.passes import Pass, batch_size

    pixels, cpu = torch.from_numpy(np.load(tiles)), torch.device("cpu")
    function, size = (
        function_of(Scorer(safetensors.torch.load_file(weights), cpu)),
        batch_size(len(pixels[0]), cpu, True),
    )
    each = Pass("fp32", lambda rows: pixels[list(rows)], lambda batch, _: function(batch), cpu, size, 1, True)
    return lambda: on_device("cpu", peers.cores(), lambda _: torch.cat(list(each.over(range(len(pixels))))).numpy())


def our_scores(weights, tiles):
    """From bytes in memory, so it also standardises them, which the peers are spared."""
    import torch

    return _our_pass(weights, tiles, lambda scorer: torch.inference_mode()(scorer.score))


def our_maps(weights, tiles):
    from histoaudit.attribution.guided_gradcam import GuidedGradCam

    return _our_pass(weights, tiles, lambda scorer: lambda batch: GuidedGradCam(scorer)(batch, True)[0])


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


def _same_scores(ours, theirs) -> str:
    gap = np.abs(ours - theirs).max()
    assert gap < MAX_GAP_IN_SD * theirs.std(), (gap, theirs.std())
    return f"Within {gap:.0e} logits"


def _same_maps(ours, theirs) -> str:
    """Rounding can flip a ReLU in either fp32 result, which with random weights changes a spot of a map much."""
    errors, sizes = (np.linalg.norm(each.reshape(len(each), -1), axis=1) for each in (ours - theirs, theirs))
    typical, whole = np.median(errors / sizes), np.linalg.norm(errors) / np.linalg.norm(sizes)
    assert typical < MAX_RELATIVE_L2, errors / sizes
    return f"Relative L2 {whole:.0e}{', **missed**' if whole >= MAX_RELATIVE_L2 else ''} (median tile {typical:.0e})"


def _same_slide(*outputs) -> str:
    ours, theirs = (np.array(sorted(each.tolist())) for each in outputs)
    assert np.array_equal(ours[:, :2], theirs[:, :2])
    gap = np.sqrt(np.mean((ours[:, 2] - theirs[:, 2]) ** 2)) / theirs[:, 2].std()
    assert gap < MAX_SLIDE_GAP_IN_SD, gap
    return f"Same {len(ours)} tiles, scores {gap:.3f} SD apart"


def _tiles_of(path, scratch) -> np.ndarray:
    import pandas as pd

    from histoaudit.api import tile_slides
    from histoaudit.imaging.codec import decode

    (tiled,) = tile_slides([path], scratch / "tiles")
    return np.stack([decode(each) for each in pd.read_parquet(tiled.table)["image"]])


def _registered(served, network: Network, tiles, weights: Path) -> None:
    """With a new head on ImageNet's weights or, if the hub lacks them, on random ones. The speed is the same."""
    import safetensors.torch
    import torch

    from histoaudit.core.recipes import TileRecipe
    from histoaudit.models.networks import as_input, new_network
    from histoaudit.models.pretrained import HUB_REPOSITORIES, imagenet_weights

    backbone = safetensors.torch.load(imagenet_weights(network.name)) if network.name in HUB_REPOSITORIES else None
    module = new_network(network.name, backbone, torch.Generator().manual_seed(0))
    if backbone is None:
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.bias.data.fill_(1)  # or so deep a random network would magnify noise, as no trained one does
        sample = tiles[:: len(tiles) // 4 or 1, :256, :256]
        torch.optim.swa_utils.update_bn([as_input(sample, torch.device("cpu"))], module)
    safetensors.torch.save_file({name: each.contiguous() for name, each in module.state_dict().items()}, weights)
    served.register(network.name, recipe=TileRecipe(), network=(network.name, module))


def _alone(network: Network, weights, tiles, scratch) -> Iterator[Row]:
    def row(stage, case, pixels, ours, peer_name, peer, agree, **options):
        np.save(path := scratch / "tiles.npy", pixels)
        contenders = warm(ours, weights, path), peer_name, warm(peer, network.torchvision_name, weights, path)
        return compare(stage, f"{network.title}, {len(pixels)} tiles of {case}", *contenders, agree, **options)

    large, target = tiles[: network.tiles_alone], network.target_alone
    small = large.reshape(-1, 8, 64, 8, 64, 3).swapaxes(2, 3).reshape(-1, 64, 64, 3)
    for case, pixels, name, peer, options in (
        ("512 px", large, "eager torch", peers.eager, {"target": target}),
        ("512 px", large, "eager torch", peers.eager, {"target": target, "threads": 1}),
        ("512 px", large, "ONNX Runtime", peers.onnx_runtime, {}),
        ("64 px", small, "eager torch", peers.eager, {}),
    ):
        yield row("The network alone", case, pixels, our_scores, name, peer, _same_scores, **options)
    few = large[: max(2, len(large) // 2)]
    yield row("Guided Grad-CAM", "512 px", few, our_maps, "captum", peers.captum, _same_maps, target=SALIENCY_TARGET)


def _of_slide(network: Network, weights, environment, path, small_path) -> tuple[Row, Row, np.ndarray]:
    """Without start-up and with it, and the peer's scores."""
    theirs, expected = (network.torchvision_name, weights, path), []

    def agree(ours, peers_scores):
        expected.append(peers_scores)
        return _same_slide(ours, peers_scores)

    options = {"target": network.target_of_slide, "turns": network.slide_turns}
    case = f"{network.title}, one turn" if network.slide_turns == 1 else network.title
    command = whole_process(
        lambda out: [*HISTOAUDIT, "predict", path, "--model", network.name, "--out", out],
        _in_folder,
        lambda _: environment,
    )
    python = warm(our_predict, environment, network.name, path, small_path, warm_up=False)
    warm_peer = warm(peers.warmed_slide_scorer, *theirs, small_path, warm_up=False)
    peer = whole_process(
        lambda out: script(peers.score_slide, *theirs, out), lambda out: np.load(out / peers.SCORES_FILE)
    )
    return (
        compare("Slide to score", f"{case}, Python, after start-up", python, PEER, warm_peer, agree, **options),
        compare("Slide to score", f"{case}, command, with start-up", command, PEER, peer, agree, **options),
        expected[0],
    )


def rows(scratch: Path, held_aside=True, slide_tiles=SLIDE_TILES, networks=NETWORKS) -> Iterator[Row]:
    from benchmarks.speed.slides import slide
    from tests.support.gateway import TENANT, Gateway

    path, small_path = (slide(tiles=count, held_aside=held_aside) for count in (slide_tiles, WARM_UP_TILES))
    tiles, served, after_start_up = _tiles_of(path, scratch), Gateway(scratch, {}), {}
    environment = {"HISTOAUDIT_STORE": served.env["HISTOAUDIT_STORE"], "HISTOAUDIT_TENANT": TENANT}
    for network in networks:
        _registered(served, network, tiles, weights := scratch / f"{network.name}.safetensors")
        yield from _alone(network, weights, tiles, scratch)
        by_python, by_command, expected = _of_slide(network, weights, environment, path, small_path)
        after_start_up[network] = by_python, expected
        yield from (by_python, by_command)
    try:
        with on_cores(len(CORES)):
            served.start()
        for network, (row, expected) in after_start_up.items():
            turn = measure(through_gateway(served, network.name, path, small_path), turns=network.slide_turns)
            yield dataclasses.replace(
                row,
                case=row.case.replace("Python", "gateway"),
                ours=dataclasses.replace(turn, output=None),
                ratio=row.peer.seconds / turn.seconds,
                agreement=_same_slide(turn.output, expected),
            )
    finally:
        served.stop()
