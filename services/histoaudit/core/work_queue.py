"""A bound on the work under way, and on the work that waits for it."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from histoaudit.core import metrics
from histoaudit.core.calls import current_call
from histoaudit.core.errors import BusyError

NO_TURN = "no_turn"


class WorkQueue:
    """First come, first served. A call that ends while it waits gives up its place at once."""

    def __init__(self, name: str, running: int, waiting: int) -> None:
        self._name, self._running, self.capacity = name, running, running + waiting
        self._lock = threading.Lock()
        self._line: deque[threading.Event] = deque()  # the first `running` of them have their turn

    @contextmanager
    def turn(self, wait_s: float | None = None) -> Iterator[None]:
        """A caller that has other replicas to ask limits its wait. With 0, it takes only an idle one."""
        call, woken = current_call(), threading.Event()
        with self._changing():
            if wait_s == 0 and self._line:
                raise self._no_turn()
            if len(self._line) >= self.capacity:
                raise BusyError(f"The {self._name} queue is full. Try again later.", "queue_full")
            self._line.append(woken)
        try:
            with call.on_end(woken.set):
                if not woken.wait(wait_s):
                    raise self._no_turn()
            call.raise_if_ended()
            yield
        finally:
            with self._changing():
                self._line.remove(woken)

    def _no_turn(self) -> BusyError:
        return BusyError(f"This {self._name} replica is at work. Try another.", NO_TURN)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            running = min(len(self._line), self._running)
            if running:
                self._line[running - 1].set()
            metrics.QUEUE.labels(self._name, "running").set(running)
            metrics.QUEUE.labels(self._name, "waiting").set(len(self._line) - running)
