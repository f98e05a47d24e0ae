"""Shares work among the cores by item, which wastes less than splitting each layer of a network."""

import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from histoaudit.core.parallel import map_ahead


def use_threads(count: int) -> None:
    """For torch's work on this thread."""
    if torch.get_num_threads() != count:  # asking first also keeps torch from resetting it at its first operation
        torch.set_num_threads(count)


def on_each_core[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """In order, on as many cores as torch may use here. Each call has one core, so nesting oversubscribes nothing."""
    if (threads := torch.get_num_threads()) == 1:
        return (function(item) for item in items)
    return map_ahead(_pool(threads), function, items, 2 * threads)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    """Kept, since oneDNN keeps its compiled kernels by thread."""
    return ThreadPoolExecutor(threads, "histoaudit-core", use_threads, (1,))
