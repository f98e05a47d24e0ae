"""Keeps error messages, which name files and patients, out of Prefect's records."""

from collections.abc import Callable
from typing import TypeVar

from histoaudit.core import errors
from histoaudit.core.errors import HistoauditError, UnavailableError
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store

Result = TypeVar("Result")


class Failure(Schema):
    error: str
    reason: str
    message: str


class StoredFailure(Exception):
    """Says only where in the store the message is."""

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(reason, key)
        self.key = key

    def original(self, store: Store) -> HistoauditError:
        failure = store.get_json(self.key, Failure)
        error: HistoauditError = getattr(errors, failure.error)(failure.message, failure.reason)
        return error


def discreetly(store: Store, work: Callable[[], Result]) -> Result:
    try:
        return work()
    except (UnavailableError, errors.StoreError):
        raise  # these name only addresses and keys, and the store may be what failed
    except HistoauditError as error:
        failure = Failure(error=type(error).__name__, reason=error.reason, message=str(error))
    # Raised out here, so that the original is not attached as its context.
    raise StoredFailure(failure.reason, store.put_json(failure))
