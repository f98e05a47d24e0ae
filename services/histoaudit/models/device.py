"""Hands out the process's CPU cores or GPU, to one job at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from histoaudit.core.errors import HistoauditError, InputError

_busy = threading.Lock()


@contextmanager
def exclusive_device(name: str, threads: int) -> Iterator[torch.device]:
    """One job already fills the device; a second would only double the memory."""
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"HISTOAUDIT_DEVICE={name}, but torch finds no such GPU. Use auto or cpu.", "no_gpu")
    with (
        _busy,
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False),
    ):
        torch.set_num_threads(threads)
        try:
            yield device
        except torch.OutOfMemoryError:
            raise HistoauditError(
                "The GPU ran out of memory. Lower training.batch_size or tiles.size_px.", "out_of_memory"
            ) from None
