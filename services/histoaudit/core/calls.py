"""The call that the running code works for: who made it, its request id, and whether anybody still waits."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, get_args

from histoaudit.core.errors import CallCancelledError, DeadlineError

Role = Literal["score", "audit", "administer", "service"]
ROLES: tuple[Role, ...] = get_args(Role)
REQUEST_ID_METADATA_KEY = "x-request-id"
WAIT_METADATA_KEY = "x-wait-ms"  # how long the call may wait for its turn; 0 asks for an idle server
STARTED_METADATA_KEY = "x-started"  # the server's answer once the work has begun
DEADLINE_SLACK_S = 0.05  # the caller's timer and ours round differently


@dataclass(frozen=True)
class Caller:
    """The role `service` is the deployment's own. It has no tenant, since its requests name one."""

    name: str
    role: Role
    tenant: str
    certified: bool = True  # False on loopback or a Unix socket without TLS


NOBODY = Caller("", "score", "", certified=False)  # no store opens for an empty tenant


class Call:
    def __init__(
        self, request_id: str = "", timeout_s: float | None = None, method: str = "", patience_s: float = 0
    ) -> None:
        """`patience_s`: how long its work waits for a service or store that is away."""
        self.patience_s = patience_s
        self.request_id, self.method, self.caller = request_id or uuid.uuid4().hex, method, NOBODY
        self.notes: dict[str, str] = {}  # for the call's line in the log: digests and pseudonyms only
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._lock, self._ended = threading.Lock(), False
        self._listeners: list[Callable[[], object]] = []

    @contextmanager
    def active(self) -> Iterator["Call"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def remaining_s(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def end(self) -> None:
        with self._lock:
            self._ended, listeners = True, list(self._listeners)
        for listener in listeners:
            listener()

    def ending(self) -> CallCancelledError | None:
        """Why nobody waits any more; None while somebody does."""
        remaining_s = self.remaining_s()
        if remaining_s is not None and remaining_s <= (DEADLINE_SLACK_S if self._ended else 0):
            return DeadlineError("The deadline passed. Allow the call longer.", "deadline_exceeded")
        return CallCancelledError("The call was cancelled.", "cancelled") if self._ended else None

    def raise_if_ended(self) -> None:
        if error := self.ending():
            raise error

    @contextmanager
    def on_end(self, listener: Callable[[], object]) -> Iterator[None]:
        """Calls `listener`, which must be quick, if the call has ended or ends during the block."""
        with self._lock:
            self._listeners.append(listener)
            ended = self._ended
        try:
            if ended:
                listener()
            yield
        finally:
            with self._lock:
                self._listeners.remove(listener)

    def sleep(self, seconds: float) -> None:
        ended = threading.Event()
        with self.on_end(ended.set):
            ended.wait(seconds)
        self.raise_if_ended()


_current: ContextVar[Call] = ContextVar("call")
_whole_process = Call()


def current_call() -> Call:
    """Outside any call, one that stands for the whole command and never ends."""
    return _current.get(_whole_process)
