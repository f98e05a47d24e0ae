"""Runs a network over tiles: in batches that suit the device and, on a GPU, by the quickest way that proves right."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.errors import InputError
from histoaudit.core.logs import log_event
from histoaudit.models.cores import on_each_core
from histoaudit.models.feeding import Load, Rows, prefetched

CORE_BATCH_PIXELS, CPU_BATCH_PIXELS = 1 << 18, 1 << 19  # activations of a larger batch fall out of the cache
GPU_BATCH_PIXELS = 1 << 23
MIN_CHECKED_TILES, MAX_CHECKED_TILES, CHECKED_SHARE = 16, 128, 0.02


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def batch_size(size_px: int, device: torch.device, on_one_core: bool = False) -> int:
    """About the same number of pixels at any tile size, and the same with any number of threads."""
    pixels = GPU_BATCH_PIXELS if is_accelerator(device) else CORE_BATCH_PIXELS if on_one_core else CPU_BATCH_PIXELS
    return max(1, pixels // size_px**2)


def in_batches(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass
class Pass[Result]:
    name: str
    load: Load
    run: Callable[[Tensor, int], Result]  # takes the loaded images, and how many the device takes at a time
    device: torch.device
    images_at_a_time: int
    copies: int = 1  # images that `load` gives for each row
    is_thread_safe: bool = False

    def over(self, rows: Rows) -> Iterator[Result]:
        """A result for each batch. When memory runs out, it goes on with batches of half the size."""
        while rows:
            batches = in_batches(rows, max(1, self.images_at_a_time // self.copies))
            try:
                for batch, result in zip(batches, self._results(batches), strict=True):
                    rows = rows[len(batch) :]
                    yield result
            except torch.OutOfMemoryError:
                if self.images_at_a_time == 1:
                    raise
                self.images_at_a_time //= 2

    def _results(self, batches: list[Rows]) -> Iterator[Result]:
        if self.is_thread_safe and not is_accelerator(self.device):
            yield from on_each_core(lambda batch: self.run(self.load(batch), self.images_at_a_time), batches)
        else:
            with closing(prefetched(self.load, batches, self.device, torch.get_num_threads())) as loaded:
                yield from (self.run(images, self.images_at_a_time) for images in loaded)


def first_that_agrees[Result](
    quick: Iterable[Pass[Result]], exact: Pass[Result], tiles: int, agree: Callable[[list[Result], list[Result]], bool]
) -> Pass[Result]:
    """The first quick pass whose results on an even sample of the tiles agree with the exact ones; or the exact one."""
    count = int(np.clip(CHECKED_SHARE * tiles, MIN_CHECKED_TILES, MAX_CHECKED_TILES))
    if not is_accelerator(exact.device) or tiles <= 2 * count:
        return exact
    sample = np.linspace(0, tiles - 1, count, dtype=int).tolist()
    expected = list(exact.over(sample))
    for candidate in quick:
        try:
            if agree(list(candidate.over(sample)), expected):
                log_event("pass_chosen", name=candidate.name)
                return candidate
        except (RuntimeError, ImportError) as error:  # the exact pass has just worked on these tiles
            log_event("pass_failed", name=candidate.name, error=type(error).__name__)
    log_event("pass_chosen", name=exact.name)
    return exact


def in_half_precision[Outputs: (Tensor, tuple[Tensor, Tensor])](
    network: Callable[..., Outputs], device: torch.device
) -> Callable[..., Outputs]:
    """A batch in which anything overflows is computed again in fp32."""

    def run(*arguments: Any) -> Outputs:
        try:
            with torch.autocast(device.type, torch.float16):
                outputs = network(*arguments)
            if (outputs if isinstance(outputs, Tensor) else outputs[0]).isfinite().all():
                return outputs
        except InputError:  # as a given model's scorer says the same
            pass
        return network(*arguments)

    return run
