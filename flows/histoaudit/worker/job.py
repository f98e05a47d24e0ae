"""One operation in a worker's hands."""

import io
import threading
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from histoaudit.core.calls import Call
from histoaudit.core.client import Client
from histoaudit.core.operations import Progress, Started, StoredOperation, StoredResult, now
from histoaudit.core.permits import Grant
from histoaudit.core.progress import Monitor
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.v1.gateway_pb2 import ResultFile

SIGNS_OF_LIFE = 9  # that must all be missed before a worker counts as lost


class Job(Monitor):
    def __init__(
        self, settings: Settings, store: Store, client: Client, operation: StoredOperation, started: Started
    ) -> None:
        self.settings, self.store, self.client = settings, store, client
        self.operation, self.started = operation, started
        self.call = Call(started.call, patience_s=settings.patience_s)
        self.files: dict[str, StoredResult] = {}
        self.stopped_as = ""  # the state for its flow run, once it has been told to stop
        self.is_over = False
        self._lock, self._step, self._parts, self._done = threading.Lock(), "Starting", 1, 0.0
        self._told: Progress | None = None

    def begin(self, step: str, parts: int) -> None:
        self.call.raise_if_ended()
        with self._lock:
            self._step, self._parts, self._done = step, max(parts, 1), 0.0

    def advance(self, step: str, parts: float) -> None:
        self.call.raise_if_ended()
        with self._lock:
            self._done += parts * (step == self._step)

    def stop(self, state: str) -> None:
        self.stopped_as = self.stopped_as or state
        self.call.end()

    def tell_progress(self) -> None:
        if self.call.ending():
            return
        with self._lock:
            progress = Progress(step=self._step, share=round(min(self._done / self._parts, 1), 3), at=now())
        told = self._told
        is_news = told is None or (told.step, told.share) != (progress.step, progress.share)
        if is_news or (told and (progress.at - told.at).total_seconds() > self.settings.worker_lost_s / SIGNS_OF_LIFE):
            self.operation.store.put_json(progress, self.operation.key("progress"))
            self._told = progress

    def keep(self, name: str, data: bytes) -> None:
        self.keep_file(name, io.BytesIO(data))

    def keep_file(self, name: str, file: BinaryIO, grant: Grant | None = None) -> None:
        size_bytes = file.seek(0, io.SEEK_END)
        key = self.operation.store.put_file(file, Path(name).suffix[1:])
        self.files[name] = StoredResult(key=key, size_bytes=size_bytes, grant=grant)

    def result_files(self) -> list[ResultFile]:
        return [
            ResultFile(name=name, size_bytes=file.size_bytes, sha256=self.store.digest_in(file.key))
            for name, file in sorted(self.files.items())
        ]


CURRENT_JOB: ContextVar[Job] = ContextVar("job")  # beside the flow's parameters, which Prefect records
