"""What the gateway and the workers tell each other about an operation. Prefect has its queue and its flow run.

Status is read from these records alone, so that it costs no call to Prefect and holds what Prefect may not see.
"""

from datetime import UTC, datetime
from typing import Any, Literal

from google.protobuf import json_format
from pydantic import Field

from histoaudit.core.errors import CallCancelledError, HistoauditError
from histoaudit.core.permits import Grant
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.schema import Schema
from histoaudit.core.statuses import status_of
from histoaudit.core.store import Store, digest_of

Method = Literal["ScoreSlide", "ValidateStudy", "StartStudy", "AuditTable"]
STARTED_FOLDER = "started"


def now() -> datetime:
    return datetime.now(UTC)


class Started(Schema):
    """Written once: the first request with an id decides what the id stands for."""

    method: Method
    request: str  # the keyed hash of the request, which names its StoredRequest and its Listing
    created: datetime
    call: str  # the id in the logs of the call that started it
    in_archive: bool = False  # a study that was started in Prefect: its files are the archive's, not uploads


class StoredRequest(Schema):
    fields: dict[str, Any]


class Use(Schema):
    """With the request, since the id of a deleted operation can be given to that of another slide."""

    operation: str
    request: str


class FlowRunLink(Schema):
    id: str


class Progress(Schema):
    step: str
    share: float
    at: datetime  # a worker writes it even if nothing has changed, as a sign of life


class StoredResult(Schema):
    key: str
    size_bytes: int
    grant: Grant | None = None


class Ending(Schema):
    """Written once, so that a cancellation and a result cannot both be told."""

    state: Literal["SUCCEEDED", "FAILED", "CANCELLED"]
    result: dict[str, Any]  # the response or the error of a google.longrunning.Operation
    files: dict[str, StoredResult] = Field(default_factory=dict)


class Candidates(Schema):
    """A study's models, as they would be registered."""

    models: list[RegisteredModel]


class StoredOperation:
    def __init__(self, store: Store, operation_id: str) -> None:
        self.id, self.store = operation_id, store.of_operation(operation_id)
        self.started_key = store.key(STARTED_FOLDER, operation_id, "json")

    @property
    def name(self) -> str:
        return f"operations/{self.id}"

    def key(self, folder: str, request: str = "") -> str:
        return self.store.key(folder, request or self.id, "json")

    def started(self) -> Started | None:
        return self.store.find_json(self.started_key, Started)

    def progress(self) -> Progress | None:
        return self.store.find_intact(self.key("progress"), Progress)

    def ending(self) -> Ending | None:
        return self.store.find_json(self.key("ending"), Ending)

    def flow_run(self) -> str:
        link = self.store.find_intact(self.key("run"), FlowRunLink)
        return link.id if link else ""

    def end(self, ending: Ending) -> None:
        if self.store.exists(self.started_key):
            self.store.create_json(ending, self.key("ending"))
        else:  # deleted meanwhile
            self.store.delete_folder(self.name)

    def fail(self, error: HistoauditError) -> None:
        started = self.started()
        status = json_format.MessageToDict(status_of(error, started.call if started else ""))
        state: Any = "CANCELLED" if isinstance(error, CallCancelledError) else "FAILED"
        self.end(Ending(state=state, result={"error": status}))

    def cancel(self) -> None:
        self.fail(CallCancelledError("The operation was cancelled.", "cancelled"))

    def note_use(self, source: str, request: str) -> None:
        """So that deleting the source finds this operation. It is an upload's checksum or an archived slide's hash."""
        key = self.store.key("uses", digest_of([self.id, request]), "json", source)
        self.store.put_json(Use(operation=self.id, request=request), key)


def note_tiled_as(store: Store, source: str, slide_digest: str) -> None:
    """So that deleting the source finds the slide's tiles and its other sources, and deleting those finds this one."""
    if source != slide_digest:
        store.put_json(Schema(), store.key("tiled", slide_digest, "json", source))
        store.put_json(Schema(), store.key("sources", source, "json", slide_digest))
