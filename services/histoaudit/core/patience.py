"""Waiting for what is away or busy."""

import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from histoaudit.core.calls import current_call
from histoaudit.core.errors import UnavailableError

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5.0

Result = TypeVar("Result")


def pauses_s() -> Iterator[float]:
    """Ever longer, and partly random, so that callers do not all return at once."""
    longest_s = FIRST_PAUSE_S
    while True:
        yield random.uniform(longest_s / 2, longest_s)
        longest_s = min(2 * longest_s, LONGEST_PAUSE_S)


def patiently(attempt: Callable[[], Result]) -> Result:
    """Repeats `attempt` while what it needs is away, for as long as the current call's patience lasts."""
    call, pauses = current_call(), pauses_s()
    give_up_at = time.monotonic() + call.patience_s
    while True:
        try:
            return attempt()
        except UnavailableError:
            if time.monotonic() >= give_up_at or call.ending():
                raise
        call.sleep(next(pauses))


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
