"""Runs work on the process's CPU cores or GPU, one job at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from histoaudit.core.errors import HistoauditError, InputError

Result = TypeVar("Result")

# One job already fills the device. Always the same thread, too: each thread that runs torch keeps a heap and a
# team of workers of its own.
_worker = ThreadPoolExecutor(1, "histoaudit-device")


def on_device(name: str, threads: int, job: Callable[[torch.device], Result]) -> Result:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"HISTOAUDIT_DEVICE={name}, but torch finds no such GPU. Use auto or cpu.", "no_gpu")
    try:
        return _worker.submit(_run, job, device, threads).result()
    except torch.OutOfMemoryError:
        raise HistoauditError(
            "The GPU ran out of memory. Lower training.batch_size or tiles.size_px.", "out_of_memory"
        ) from None


def _run(job: Callable[[torch.device], Result], device: torch.device, threads: int) -> Result:
    torch.set_num_threads(threads)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        return job(device)
