"""Every error that histoaudit raises on purpose. A message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class HistoauditError(Exception):
    """Base class. `reason` is a stable code that programs can match on; `field` is the request's field at fault."""

    def __init__(self, message: str, reason: str = "failed", field: str = "") -> None:
        super().__init__(message)
        self.reason, self.field = reason, field


class InputError(HistoauditError):
    """The user's input is wrong. The command exits with 2."""


class SlideError(InputError):
    """One slide cannot be used. A cohort goes on without it."""


class NotFoundError(InputError):
    """The request names something that does not exist, or is another tenant's."""


class ConflictError(InputError):
    """The request's name or id is already used for something else."""


class RefusedError(InputError):
    """The request is well formed, but the state of what it names forbids it."""


class UnauthenticatedError(InputError):
    """The caller's certificate names no caller, or was revoked."""


class DeniedError(InputError):
    """The caller's role does not allow the call."""


class StoreError(HistoauditError):
    """A stored object is missing, damaged or cannot be written."""


class UnavailableError(HistoauditError):
    """A service or the store did not answer. Trying again may help."""


class BusyError(UnavailableError):
    """A service's queue is full. Trying again later will help."""


class CallCancelledError(HistoauditError):
    """Nobody waits for the work any more."""


class DeadlineError(CallCancelledError):
    """The call's deadline passed."""


@contextmanager
def said_of(place: str) -> Iterator[None]:
    """Puts the file, and the part of it, before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}", error.reason, error.field) from None


@contextmanager
def in_field(field: str) -> Iterator[None]:
    """Lays an InputError at a field of the request. A field that it already names lies inside this one."""
    try:
        yield
    except InputError as error:
        error.field = f"{field}.{error.field}" if error.field else field
        raise
