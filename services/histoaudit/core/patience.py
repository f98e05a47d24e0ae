"""Waiting for what is away or busy."""

import functools
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from histoaudit.core.calls import current_call
from histoaudit.core.errors import UnavailableError

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5.0


def pauses_s() -> Iterator[float]:
    """Ever longer, and partly random, so that callers do not all return at once."""
    longest_s = FIRST_PAUSE_S
    while True:
        yield random.uniform(longest_s / 2, longest_s)
        longest_s = min(2 * longest_s, LONGEST_PAUSE_S)


class Patience:
    """As much as the current call has, from the first failure on."""

    def __init__(self) -> None:
        self._call, self._pauses, self._give_up_at = current_call(), pauses_s(), math.inf

    def has_run_out(self) -> bool:
        """Ask at each failure: the first starts the clock."""
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._call.patience_s)
        return time.monotonic() >= self._give_up_at

    def renew(self) -> None:
        self._give_up_at = math.inf

    def pause_or_raise(self, error: UnavailableError) -> None:
        if self.has_run_out():
            raise error
        self._call.sleep(next(self._pauses))


def patiently[Result](attempt: Callable[[], Result]) -> Result:
    """Repeats `attempt` while what it needs is away."""
    patience = Patience()
    while True:
        try:
            return attempt()
        except UnavailableError as error:
            patience.pause_or_raise(error)


class PatientBlobs:
    """Blobs whose every operation is done `patiently`. Each is safe to repeat."""

    def __init__(self, blobs: Any) -> None:
        self._blobs = blobs

    def put(self, key: str, data: BinaryIO, size_bytes: int) -> None:
        start = data.tell()

        def from_the_start() -> None:
            data.seek(start)
            self._blobs.put(key, data, size_bytes)

        patiently(from_the_start)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = getattr(self._blobs, name)
        return lambda *arguments, **options: patiently(functools.partial(operation, *arguments, **options))
