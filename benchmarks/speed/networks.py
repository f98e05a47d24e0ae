"""The networks alone, and Guided Grad-CAM."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed import network_peers as peers
from benchmarks.speed.harness import Row, compare, warm

TILES, WARM_UP_TILES = 200, 4
MAX_GAP_IN_SD = 1e-3  # on the same pixels
MAX_RELATIVE_L2 = 2e-3
SALIENCY_TARGET = 1.75


@dataclasses.dataclass(frozen=True)
class Network:
    title: str
    name: str
    torchvision_name: str
    few_tiles: int  # for the rows that vary one thing
    explained_tiles: int
    target_alone: float
    target_of_slide: float


NETWORKS = (
    Network("ShuffleNet", "shufflenet_v2", "shufflenet_v2_x1_0", 24, TILES, 2.2, 3),
    Network("ResNet-18", "resnet18", "resnet18", 8, 50, 1.4, 1.5),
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


def tiles_of(path, scratch, count) -> np.ndarray:
    import pandas as pd

    from histoaudit.api import tile_slides
    from histoaudit.imaging.codec import decode

    (tiled,) = tile_slides([path], scratch / "tiles")
    return np.stack([decode(each) for each in pd.read_parquet(tiled.table)["image"][:count]])


def write_network(network: Network, tiles, weights: Path):
    """With a new head on ImageNet's weights or, if the hub lacks them, on random ones. The speed is the same."""
    import safetensors.torch
    import torch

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
    return module


def warmed(set_up, *arguments):
    """The last argument is the file of tiles. A few of them warm the process, since all would double the time."""
    np.save(few := arguments[-1].with_name(f"few-{os.getpid()}.npy"), np.load(arguments[-1], "r")[:WARM_UP_TILES])
    set_up(*arguments[:-1], few)()
    return set_up(*arguments)


def _alone(network: Network, weights, tiles, scratch) -> Iterator[Row]:
    def row(stage, pixels, ours, peer_name, peer, agree, **options):
        np.save(path := scratch / "tiles.npy", pixels)
        case = f"{network.title}, {len(pixels)} tiles of {pixels.shape[1]} px"
        jobs = (ours, weights, path), (peer, network.torchvision_name, weights, path)
        is_long = options.get("turns") == 1
        mine, theirs = (warm(warmed, *job, warm_up=False) if is_long else warm(*job) for job in jobs)
        return compare(stage, case, mine, peer_name, theirs, agree, **options)

    few, target = tiles[: network.few_tiles], network.target_alone
    for pixels, name, peer, options in (
        (tiles, "eager torch", peers.eager, {"target": target, "turns": 1}),
        (few, "eager torch", peers.eager, {"target": target, "threads": 1}),
        (few, "ONNX Runtime", peers.onnx_runtime, {}),
    ):
        yield row("The network alone", pixels, our_scores, name, peer, _same_scores, **options)
    if network is NETWORKS[0]:
        small = few.reshape(-1, 8, 64, 8, 64, 3).swapaxes(2, 3).reshape(-1, 64, 64, 3)
        yield row("The network alone", small, our_scores, "eager torch", peers.eager, _same_scores)
    explained = tiles[: network.explained_tiles]
    yield row(
        "Guided Grad-CAM", explained, our_maps, "captum", peers.captum, _same_maps, target=SALIENCY_TARGET, turns=1
    )


def rows(scratch: Path, held_aside=True, networks=NETWORKS) -> Iterator[Row]:
    from benchmarks.speed.slides import slide

    tiles = tiles_of(slide(held_aside=held_aside), scratch, TILES)
    for network in networks:
        write_network(network, tiles, weights := scratch / f"{network.name}.safetensors")
        yield from _alone(network, weights, tiles, scratch)
