"""Runs work on the process's CPU cores or GPU, one job at a time."""

import contextvars
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

import torch

from histoaudit.core.calls import current_call
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.heap import reuse_large_buffers
from histoaudit.models.cores import use_threads

# One job already fills the device. Always the same thread, too: each thread that runs torch keeps a heap and a
# team of workers of its own.
_worker = ThreadPoolExecutor(1, "histoaudit-device")


def find_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"HISTOAUDIT_DEVICE={name}, but torch finds no such GPU. Use auto or cpu.", "no_gpu")
    return device


def on_device[Result](name: str, threads: int, job: Callable[[torch.device], Result]) -> Result:
    """A job whose call ends while it waits for the device never starts."""
    call = current_call()
    future = _worker.submit(contextvars.copy_context().run, _run, job, find_device(name), threads)
    try:
        with call.on_end(future.cancel):
            return future.result()
    except CancelledError:
        call.raise_if_ended()
        raise
    except torch.OutOfMemoryError:
        raise HistoauditError(
            "The GPU ran out of memory. Lower training.batch_size or tiles.size_px.", "out_of_memory"
        ) from None


def _run[Result](job: Callable[[torch.device], Result], device: torch.device, threads: int) -> Result:
    use_threads(threads)
    reuse_large_buffers()
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        try:
            return job(device)
        except Exception as error:
            # An error lingers until a full garbage collection, and would keep the job's tensors from the next job.
            traceback.clear_frames(error.__traceback__)
            raise
