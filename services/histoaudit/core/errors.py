"""Every error that histoaudit raises on purpose. A message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class HistoauditError(Exception):
    """Base class. `reason` is a stable code that programs can match on."""

    def __init__(self, message: str, reason: str = "failed") -> None:
        super().__init__(message)
        self.reason = reason


class InputError(HistoauditError):
    """The user's input is wrong. The command exits with 2."""


class SlideError(InputError):
    """One slide cannot be used. A cohort goes on without it."""


class StoreError(HistoauditError):
    """A stored object is missing, damaged or cannot be written."""


class UnavailableError(HistoauditError):
    """A service or the store did not answer. Trying again may help."""


@contextmanager
def said_of(place: str) -> Iterator[None]:
    """Puts the file, and the part of it, before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}", error.reason) from None
