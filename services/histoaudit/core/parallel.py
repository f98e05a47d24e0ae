"""Ordered, bounded read-ahead on threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, wait


def map_ahead[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result]:
    """Like `pool.map`, but at most `ahead` results wait in memory, and no work goes on once its reader closes it."""
    pending: deque[Future[Result]] = deque()
    reader = threading.current_thread()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        running = [future for future in pending if not future.cancel()]
        # The garbage collector closes an abandoned one on any thread, even the pool's, which would wait for itself.
        if threading.current_thread() is reader:
            wait(running)
