"""Training from stored tiles, beside the same steps on tensors that are already in memory."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.harness import Row, compare, warm
from benchmarks.speed.slides import slide

BATCH_SIZE, LEARNING_RATE = 16, 1e-4
CASES = (("shufflenet_v2", 512, 48), ("shufflenet_v2", 224, 192), ("resnet18", 224, 48))  # with tile size and count
MAX_WEIGHT_GAP = 1e-6


def _tiles(folder: str, size_px: int, count: int) -> Any:
    """The first tiles of a slide of real tissue, in a folder store."""
    import pandas as pd

    from histoaudit.api import tile_slides
    from histoaudit.core.blobs import FolderBlobs
    from histoaudit.core.packs import PackedImages, put_pack
    from histoaudit.core.store import Store
    from histoaudit.training.fit import LabelledTiles

    (tiled,) = tile_slides([slide(tiles=100, held_aside=True)], folder, size_px=size_px)
    rows = pd.read_parquet(tiled.table)[["x", "y", "image"]].head(count).to_dict("records")
    store = Store(FolderBlobs(Path(folder)), "local")
    images = PackedImages(store, put_pack(store, rows, "tile", None)[1], "tile")  # type: ignore[arg-type]
    return LabelledTiles(images, np.arange(count) % 2 == 0, size_px)


def from_store(folder: str, architecture: str, size_px: int, count: int) -> Callable[[], np.ndarray]:
    """The whole of `fit`, with a validation of two tiles."""
    from histoaudit.models.device import on_device
    from histoaudit.training.fit import LabelledTiles, Schedule, fit

    tiles, threads = _tiles(folder, size_px, count), len(os.sched_getaffinity(0))
    few = LabelledTiles([tiles.images[0], tiles.images[1]], tiles.labels[:2], size_px)
    schedule = Schedule(1, BATCH_SIZE, LEARNING_RATE, count)

    def work() -> np.ndarray:
        fitted = on_device("cpu", threads, lambda cpu: fit(architecture, None, tiles, few, schedule, 0, cpu, threads))
        return fitted.weights["fc.weight"].numpy()

    return work


def from_memory(folder: str, architecture: str, size_px: int, count: int) -> Callable[[], np.ndarray]:
    """A plain loop over the same batches: decoded, flipped and standardised beforehand."""
    import torch

    from histoaudit.core.heap import reuse_large_buffers
    from histoaudit.imaging.codec import decode
    from histoaudit.models.networks import as_input, new_network
    from histoaudit.training.fit import Schedule, drawn_steps
    from histoaudit.training.steps import flipped

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    reuse_large_buffers()  # as ours does, so that only the feeding differs
    tiles, batches = _tiles(folder, size_px, count), []
    for rows, flips in zip(*drawn_steps(tiles.labels, Schedule(1, BATCH_SIZE, LEARNING_RATE, count), 0), strict=True):
        pixels = flipped(torch.from_numpy(np.stack([decode(tiles.images[row]) for row in rows])), flips)
        batches.append((as_input(pixels, torch.device("cpu")), torch.tensor(tiles.labels[rows]).float()))

    def work() -> np.ndarray:
        network = new_network(architecture, None, torch.Generator().manual_seed(0))
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
        for inputs, targets in batches:
            optimiser.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(network(inputs)[:, 0], targets).backward()
            optimiser.step()
        return network.get_parameter("fc.weight").detach().numpy()

    return work


def _same_weights(ours: np.ndarray, theirs: np.ndarray) -> str:
    gap = np.abs(ours - theirs).max()
    assert gap < MAX_WEIGHT_GAP, gap
    return f"The last layer's weights differ by {gap:.0g}"


def rows(scratch: Path) -> Iterator[Row]:
    for architecture, size_px, count in CASES:
        case = (str(scratch), architecture, size_px, count)
        yield compare(
            "Training from stored tiles",
            f"{architecture}, {count} tiles of {size_px} px",
            warm(from_store, *case, warm_up=False),
            "tensors in memory",
            warm(from_memory, *case, warm_up=False),
            _same_weights,
            target=0.9,
        )
