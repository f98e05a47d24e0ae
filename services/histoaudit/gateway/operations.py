"""google.longrunning.Operations, and how an operation starts."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from google.longrunning import operations_pb2 as pb
from google.longrunning import operations_pb2_grpc as rpc
from google.protobuf import json_format
from google.protobuf.empty_pb2 import Empty

from histoaudit.core.calls import current_call
from histoaudit.core.errors import BusyError, ConflictError, HistoauditError, InputError, NotFoundError, RefusedError
from histoaudit.core.flow_runs import FlowRun, FlowRuns
from histoaudit.core.gateway_messages import Request
from histoaudit.core.operations import (
    STARTED_FOLDER,
    FlowRunLink,
    Method,
    Started,
    StoredOperation,
    StoredRequest,
    now,
)
from histoaudit.core.store import DIGEST, Store
from histoaudit.core.work_queue import WorkQueue
from histoaudit.gateway.access import may_call, require_role
from histoaudit.gateway.deletion import delete_operation
from histoaudit.gateway.named_files import listing_of
from histoaudit.v1.gateway_pb2 import OperationMetadata, OperationState

MAX_REQUEST_ID_CHARACTERS = 200
PAGE_SIZE = 100
STARTS_AT_ONCE, WAITS_AT_ONCE = 64, 128
MAX_WAIT_S = 15  # under the time that a server takes to drain
LOOK_EVERY_S = 0.2
ASK_PREFECT_EVERY_S = 15

Prepare = Callable[[], list[str]]  # refuses a request, or returns its sources besides uploads


class Operations(rpc.OperationsServicer):  # type: ignore[misc]
    def __init__(self, own_store: Callable[[], Store], flow_runs: FlowRuns, most_unfinished: int) -> None:
        self._own_store, self._flow_runs, self._most_unfinished = own_store, flow_runs, most_unfinished
        # One start at a time, or a burst would pass the limit before any of it was counted.
        self._starts, self._waits = WorkQueue("start", 1, STARTS_AT_ONCE - 1), WorkQueue("wait", WAITS_AT_ONCE, 0)
        self._background = ThreadPoolExecutor(1, "histoaudit-reconcile")
        self._lock, self._asked, self._asked_since = threading.Lock(), set[str](), 0.0

    def start(self, method: Method, request: Request, prepare: Prepare = list) -> pb.Operation:
        """A retry gets its operation even if the request would now be refused."""
        store = self._own_store()
        if len(request.request_id) > MAX_REQUEST_ID_CHARACTERS:
            message = f"A request id has up to {MAX_REQUEST_ID_CHARACTERS} characters."
            raise InputError(message, "invalid_value", "request_id")
        operation = StoredOperation(store, store.pseudonym("operation", request.request_id or uuid.uuid4().hex))
        current_call().notes["operation"] = operation.id
        request.request_id = ""
        digest = store.pseudonym(method, json_format.MessageToDict(request))
        wanted = Started(method=method, request=digest, created=now(), call=current_call().request_id)
        started = operation.started() or self._record(operation, wanted, request, prepare)
        if started.request != digest:
            raise ConflictError("Another request has that id. Choose a new id.", "request_id_reused", "request_id")
        if not operation.flow_run():
            self._flow_run(operation, started)
        return self._described(operation, started)

    def find(self, name: str, field: str = "name") -> tuple[StoredOperation, Started]:
        operation_id, call = name.removeprefix("operations/"), current_call()
        if DIGEST.fullmatch(operation_id):
            call.notes["operation"] = operation_id
            operation = StoredOperation(self._own_store(), operation_id)
            if started := operation.started():
                require_role(call.caller, started.method)
                return operation, started
        raise NotFoundError("There is no such operation. Check its name.", "unknown_operation", field)

    def GetOperation(self, request: pb.GetOperationRequest, context: Any) -> pb.Operation:
        return self._described(*self.find(request.name))

    def WaitOperation(self, request: pb.WaitOperationRequest, context: Any) -> pb.Operation:
        (operation, started), call = self.find(request.name), current_call()
        asked_s = request.timeout.ToMilliseconds() / 1000 if request.HasField("timeout") else MAX_WAIT_S
        until = time.monotonic() + min(asked_s, MAX_WAIT_S, 0.9 * (call.remaining_s() or 2 * MAX_WAIT_S))
        with self._waits.turn():
            while not operation.store.exists(operation.key("ending")) and (left_s := until - time.monotonic()) > 0:
                call.sleep(min(left_s, LOOK_EVERY_S))
        return self._described(operation, started)

    def ListOperations(self, request: pb.ListOperationsRequest, context: Any) -> pb.ListOperationsResponse:
        if request.filter:
            raise InputError("Filters are not supported. Leave it empty.", "invalid_value", "filter")
        if request.page_size < 0:
            raise InputError("A page's size cannot be negative.", "invalid_value", "page_size")
        store, page = self._own_store(), pb.ListOperationsResponse()
        for operation_id in map(store.digest_in, store.keys(STARTED_FOLDER)):
            if len(page.operations) == min(request.page_size or PAGE_SIZE, PAGE_SIZE):
                page.next_page_token = operation_id
                break
            operation = StoredOperation(store, operation_id)
            started = operation_id >= request.page_token and operation.started()
            if started and may_call(current_call().caller, started.method):
                page.operations.append(self._described(operation, started))
        return page

    def CancelOperation(self, request: pb.CancelOperationRequest, context: Any) -> Empty:
        """Work that has begun is done only when its worker has stopped it."""
        operation, started = self.find(request.name)
        if not operation.ending():
            run = self._flow_run(operation, started)
            if not run.is_over and self._flow_runs.propose(run.id, "CANCELLING")[1] == "CANCELLED":
                operation.cancel()
        return Empty()

    def DeleteOperation(self, request: pb.DeleteOperationRequest, context: Any) -> Empty:
        operation, _ = self.find(request.name)
        if not operation.ending():
            raise RefusedError("The operation is not done. Cancel it, and wait for it.", "operation_running", "name")
        delete_operation(operation, self._flow_runs)
        return Empty()

    def _record(self, operation: StoredOperation, wanted: Started, request: Request, prepare: Prepare) -> Started:
        store, sources = operation.store, prepare()
        listing = listing_of(store, request)
        with self._starts.turn():
            if started := operation.started():
                return started
            if self._flow_runs.count_unfinished(store.tenant) >= self._most_unfinished:
                raise BusyError(
                    f"The tenant has {self._most_unfinished} unfinished operations, the limit. Try again later.",
                    "too_many_operations",
                )
            self._flow_runs.deployment(wanted.method)
            for source in {*sources, *(file.sha256 for file in listing.files.values())}:
                operation.note_use(source, wanted.request)
            store.put_json(listing, operation.key("listings", wanted.request))
            fields = json_format.MessageToDict(request)
            store.put_json(StoredRequest(fields=fields), operation.key("requests", wanted.request))
            started = store.create_json(wanted, operation.started_key)
            self._flow_run(operation, started)
            return started

    def _flow_run(self, operation: StoredOperation, started: Started) -> FlowRun:
        """Starts it if Prefect has none, and ends the operation if its run was ended from outside."""
        run = self._flow_runs.find(operation.flow_run()) if started.in_archive else None
        run = run or self._flow_runs.start(started.method, operation.store.tenant, operation.id)
        if operation.flow_run() != run.id:
            operation.store.put_json(FlowRunLink(id=run.id), operation.key("run"))
        if run.state == "CANCELLED":
            operation.cancel()
        elif run.is_over:
            operation.fail(HistoauditError("The flow run ended without a result.", "flow_run_lost"))
        return run

    def _described(self, operation: StoredOperation, started: Started) -> pb.Operation:
        described = pb.Operation(name=operation.name)
        metadata = OperationMetadata(method=started.method, flow_run=operation.flow_run())
        metadata.create_time.FromDatetime(started.created)
        state = "QUEUED"
        if ending := operation.ending():
            described.done, state = True, ending.state
            json_format.ParseDict(ending.result, described)
        else:
            if progress := operation.progress():
                state, metadata.step, metadata.step_share = "RUNNING", progress.step, progress.share
            if (now() - (progress.at if progress else started.created)).total_seconds() > ASK_PREFECT_EVERY_S:
                self._reconcile_soon(operation, started)
        metadata.state = OperationState.Value(f"OPERATION_STATE_{state}")
        described.metadata.Pack(metadata)
        return described

    def _reconcile_soon(self, operation: StoredOperation, started: Started) -> None:
        """For one that no worker reports on. In the background, so that status never waits for Prefect."""

        def reconcile() -> None:
            with suppress(HistoauditError):  # the next status call tries again
                if time.monotonic() - asked_at < ASK_PREFECT_EVERY_S and operation.started() and not operation.ending():
                    self._flow_run(operation, started)

        with self._lock:
            if (asked_at := time.monotonic()) - self._asked_since > ASK_PREFECT_EVERY_S:
                self._asked, self._asked_since = set(), asked_at
            if operation.id not in self._asked:
                self._asked.add(operation.id)
                self._background.submit(reconcile)
