"""What every servicer shares: the store, a bounded queue, streamed progress, and the hooks that the server calls."""

import contextvars
import queue
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import grpc

from histoaudit.core.blobs import open_blobs
from histoaudit.core.calls import STARTED_METADATA_KEY, WAIT_METADATA_KEY, Call, Caller, current_call
from histoaudit.core.errors import DeniedError
from histoaudit.core.progress import OnProgress
from histoaudit.core.scratch import in_temporary_folder
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome
from histoaudit.core.store import Store
from histoaudit.core.work_queue import WorkQueue
from histoaudit.v1.common_pb2 import Output, Progress


class Servicer(ABC):
    """A method reports a problem by raising a HistoauditError, never through `context.abort`."""

    public: ClassVar[bool] = False  # called from outside the deployment, and so told nothing of the server's faults
    also_serves: ClassVar[tuple[str, ...]] = ()  # full names of further gRPC services that `register` adds
    most_running: ClassVar[int | None] = None  # if fewer calls than HISTOAUDIT_PARALLEL_CALLS fill a replica

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._blobs = open_blobs(settings)
        name = type(self).__name__.removesuffix("Servicer").lower()
        self.queue = WorkQueue(name, self.most_running or settings.parallel_calls, settings.queued_calls)

    @abstractmethod
    def register(self, server: grpc.Server) -> None: ...

    def store_of(self, tenant: str) -> Store:
        return Store(self._blobs, tenant)

    def check_ready(self) -> None:
        """Raises if the service cannot work now."""
        self._blobs.check()

    def authorise(self, caller: Caller, method: str) -> None:
        """Raises to refuse the call. An inner service's requests name any tenant, so only the deployment may ask."""
        if caller.role != "service":
            raise DeniedError("Only the deployment's own services may call this one. Call the gateway.", "wrong_role")

    def finished(self, call: Call, code: str, reason: str) -> None:  # noqa: B027
        """Hears how each call ended, refused ones too, before its caller does."""

    def answer[Response](
        self,
        context: grpc.ServicerContext,
        tenant: str,
        response_type: Callable[..., Response],
        work: Callable[[Store, OnProgress], Outcome],
    ) -> Iterator[Response]:
        """Run `work` in its turn, on a thread of its own, and stream its progress and then its output."""
        events: queue.SimpleQueue[Progress | Output | BaseException] = queue.SimpleQueue()
        call, store = current_call(), self.store_of(tenant or "local")
        call.notes["tenant"] = store.tenant

        def on_progress(done: int, total: int) -> None:
            call.raise_if_ended()
            events.put(Progress(done=done, total=total))

        def run() -> None:
            try:
                with self.queue.turn(_wait_s(context)), in_temporary_folder():
                    context.send_initial_metadata(((STARTED_METADATA_KEY, "1"),))
                    outcome = work(store, on_progress)
                events.put(Output(manifest=outcome.key, reused=outcome.reused))
            except Exception as error:
                events.put(error)
            except SystemExit as error:  # a user's model may call sys.exit
                events.put(RuntimeError(f"the code exited with {error.code}"))

        threading.Thread(target=contextvars.copy_context().run, args=[run], name="histoaudit-call").start()
        while isinstance(event := events.get(), Progress):
            yield response_type(progress=event)
        if isinstance(event, BaseException):
            raise event
        yield response_type(output=event)


def _wait_s(context: grpc.ServicerContext) -> float | None:
    stated = str(dict(context.invocation_metadata()).get(WAIT_METADATA_KEY, ""))
    return int(stated) / 1000 if re.fullmatch(r"[0-9]{1,9}", stated) else None
