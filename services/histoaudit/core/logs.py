"""A server's log: one JSON object a line, with the request id, and no text that came from a user's data."""

import faulthandler
import json
import logging
import signal
import sys
import threading
import traceback
from datetime import UTC, datetime
from pathlib import PurePath

from histoaudit.core.calls import current_call

STANDARD_ERROR = 2

log = logging.getLogger("histoaudit")


def log_event(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Give only codes, counts, digests and pseudonyms: never a message, a file name or a patient id."""
    log.log(level, "%s %s", event, fields, extra={"fields": {"event": event, **fields}})


def log_fault(error: BaseException, **fields: object) -> None:
    log_event("fault", logging.ERROR, **fields, error=type(error).__name__, frames=frames_of(error))


def frames_of(error: BaseException) -> list[str]:
    """Where it was raised. Its message may name a file or a patient."""
    frames = traceback.extract_tb(error.__traceback__)
    return [f"{PurePath(*PurePath(each.filename).parts[-2:])}:{each.lineno} {each.name}" for each in frames]


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if (fields := getattr(record, "fields", None)) is not None and record.name == log.name:
            said = dict(fields)
        else:  # libraries quote file names and headers, so only the place is kept
            said = {"event": "library_message", "logger": record.name, "at": f"{record.filename}:{record.lineno}"}
        if record.exc_info and (error := record.exc_info[1]):
            said |= {"error": type(error).__name__, "frames": frames_of(error)}
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "request_id": current_call().request_id}
        return json.dumps(line | said, default=str)


def log_as_json() -> None:
    """To standard error, for the whole process. SIGUSR1 adds, as plain text, where each thread is."""
    faulthandler.register(signal.SIGUSR1, STANDARD_ERROR)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    # Python would print the message of an exception that nothing caught.
    sys.excepthook = lambda kind, error, trace: log_fault(error)
    threading.excepthook = lambda caught: log_fault(caught.exc_value or caught.exc_type())
