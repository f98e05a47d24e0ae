"""Streams encoded images as decoded batches, a few steps ahead of the network."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from histoaudit.core.parallel import map_ahead
from histoaudit.imaging.codec import decode

BATCH_PIXELS = 1 << 19  # activations of a larger batch fall out of a CPU's cache
GPU_BATCH_PIXELS = 1 << 23


class EncodedImages(Protocol):
    """A list of bytes will do."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> bytes: ...


def stream_batches(images: EncodedImages, batches: Iterable[Sequence[int]], threads: int = 2) -> Iterator[NDArray[Any]]:
    def load(rows: Sequence[int]) -> NDArray[Any]:
        return np.stack([decode(images[row]) for row in rows])

    with ThreadPoolExecutor(threads, "histoaudit-decode") as pool:
        yield from map_ahead(pool, load, batches, ahead=threads)


def in_order(count: int, size_px: int, on_gpu: bool = False, copies: int = 1) -> list[range]:
    """Consecutive batches that hold about the same number of pixels at any tile size."""
    size = max(1, (GPU_BATCH_PIXELS if on_gpu else BATCH_PIXELS) // (copies * size_px**2))
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
