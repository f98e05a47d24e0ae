"""Keeps error messages, which name files and patients, out of Prefect's records."""

import traceback
from collections.abc import Callable

from histoaudit.core import errors
from histoaudit.core.errors import CallCancelledError, HistoauditError, StoreError, UnavailableError
from histoaudit.core.logs import log_fault
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store


class Failure(Schema):
    error: str
    reason: str
    message: str
    field: str = ""


class StoredFailure(Exception):
    """Says only where in the store the message is."""

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(reason, key)
        self.key = key

    def original(self, store: Store) -> HistoauditError:
        failure = store.get_json(self.key, Failure)
        error: HistoauditError = getattr(errors, failure.error)(failure.message, failure.reason, failure.field)
        return error


def discreetly[Result](store: Store, work: Callable[[], Result]) -> Result:
    try:
        return work()
    except StoredFailure, UnavailableError, StoreError, CallCancelledError:
        raise  # these name only addresses and keys, and the store may be what failed
    except HistoauditError as error:
        failure = Failure(error=type(error).__name__, reason=error.reason, message=str(error), field=error.field)
    except Exception as error:  # a KeyError, say, quotes the patient that it missed
        log_fault(error)
        message = "histoaudit has a fault. Please report it.\n" + "".join(traceback.format_exception(error))
        failure = Failure(error=HistoauditError.__name__, reason="internal", message=message)
    # Prefect sees this key, and a plain hash of a short message would give away the name in it.
    key = store.key("failures", store.pseudonym("failure", failure.model_dump()), "json")
    # Raised out here, so that the original is not attached as its context.
    raise StoredFailure(failure.reason, store.put_json(failure, key))
