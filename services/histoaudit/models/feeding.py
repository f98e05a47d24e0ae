"""Brings stored tiles to a device in batches, a few steps ahead of the network."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.parallel import map_ahead
from histoaudit.imaging.arrays import RGB

JPEG_SIGNATURE = b"\xff\xd8"

Rows = Sequence[int]
Load = Callable[[Rows], Tensor]  # bytes on the device: (images, height, width, channels)

# nvJPEG writes from a stream of its own, so it must not be handed memory that another thread's copy still reads.
_decoding = threading.Lock()


class EncodedImages(Protocol):
    """A list of bytes will do."""

    def __len__(self) -> int: ...
    def __getitem__(self, row: int, /) -> bytes: ...


def uploaded(images: Sequence[RGB], device: torch.device) -> Tensor:
    """Stacked in pinned memory, from which a GPU copies while it computes."""
    batch = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.stack(images, out=batch.numpy())
    return batch.to(device, non_blocking=True)


def decoded_on_host(images: EncodedImages, decode: Callable[[bytes], RGB], device: torch.device) -> Load:
    return lambda rows: uploaded([decode(images[row]) for row in rows], device)


def decoded_on_device(images: EncodedImages, device: torch.device) -> Load | None:
    """Only JPEG can be. A GPU's decoder does not give exactly the CPU's pixels."""
    if not images[0].startswith(JPEG_SIGNATURE):
        return None

    def load(rows: Rows) -> Tensor:
        from torchvision.io import ImageReadMode, decode_jpeg

        files = [torch.frombuffer(bytearray(images[row]), dtype=torch.uint8) for row in rows]
        with _decoding:
            batch = torch.stack([each.permute(1, 2, 0) for each in decode_jpeg(files, ImageReadMode.RGB, device)])
            if batch.is_cuda:
                torch.cuda.current_stream(device).synchronize()
        return batch

    return load


def prefetched(load: Load, batches: Iterable[Rows], device: torch.device, threads: int) -> Generator[Tensor]:
    """Loads on other threads and, on a GPU, on another stream."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def ready(rows: Rows) -> Tensor:
        if stream is None:
            return load(rows)
        with torch.cuda.stream(stream):
            batch = load(rows)
        stream.synchronize()
        return batch

    with (
        ThreadPoolExecutor(threads, "histoaudit-load") as pool,
        closing(map_ahead(pool, ready, batches, threads)) as loaded,
    ):
        for batch in loaded:
            if stream is not None:
                batch.record_stream(torch.cuda.current_stream(device))
            yield batch
