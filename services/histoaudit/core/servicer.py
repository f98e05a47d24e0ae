"""What every servicer shares: the store, streamed progress, cancellation and error codes."""

import logging
import queue
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from histoaudit.core.blobs import open_blobs
from histoaudit.core.errors import HistoauditError
from histoaudit.core.messages import REASON_METADATA_KEY, STATUS_BY_ERROR
from histoaudit.core.progress import OnProgress
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome
from histoaudit.core.store import Store
from histoaudit.v1.common_pb2 import Output, Progress

Response = TypeVar("Response")
MAX_DETAILS_CHARACTERS = 2000  # gRPC drops a status whose metadata is too large

log = logging.getLogger("histoaudit")


class _CallEnded(Exception):
    """The caller cancelled, or its deadline passed."""


class Servicer(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._blobs = open_blobs(settings)

    @abstractmethod
    def register(self, server: grpc.Server) -> None: ...

    def answer(
        self,
        context: grpc.ServicerContext,
        tenant: str,
        response_type: Callable[..., Response],
        work: Callable[[Store, OnProgress], Outcome],
    ) -> Iterator[Response]:
        """Run `work` on a thread of its own, and stream its progress and then its output."""
        events: queue.SimpleQueue[Progress | Output | HistoauditError] = queue.SimpleQueue()

        def on_progress(done: int, total: int) -> None:
            if not context.is_active():
                raise _CallEnded
            events.put(Progress(done=done, total=total))

        def run() -> None:
            try:
                outcome = work(Store(self._blobs, tenant or "local"), on_progress)
                events.put(Output(manifest=outcome.key, reused=outcome.reused))
            except Exception as error:
                events.put(_for_the_caller(error, context.is_active()))

        threading.Thread(target=run, name="histoaudit-call").start()
        while isinstance(event := events.get(), Progress):
            yield response_type(progress=event)
        if isinstance(event, HistoauditError):
            context.set_trailing_metadata(((REASON_METADATA_KEY, event.reason),))
            context.abort(STATUS_BY_ERROR[type(event)], str(event)[:MAX_DETAILS_CHARACTERS])
        yield response_type(output=event)


def _for_the_caller(error: Exception, caller_waits: bool) -> HistoauditError:
    if isinstance(error, HistoauditError):
        return error
    if caller_waits:
        # The message may hold a file name, so the log gets only the type and the frames.
        log.error("%s in a call:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return HistoauditError(f"{type(error).__name__}: {error}", "internal")
