"""GatewayService."""

import itertools
from collections.abc import Iterator
from typing import Any

import grpc
from google.longrunning import operations_pb2_grpc
from google.longrunning.operations_pb2 import Operation

from histoaudit.core.archive import archived_address, archived_source
from histoaudit.core.calls import Call, Caller, current_call
from histoaudit.core.errors import InputError, NotFoundError, RefusedError, UnauthenticatedError, in_field
from histoaudit.core.flow_runs import FlowRuns
from histoaudit.core.gateway_messages import model_message
from histoaudit.core.messages import from_message
from histoaudit.core.operations import Candidates
from histoaudit.core.permits import REGIONAL_FILES, WITHHELD, Allowance, Permit, allowance_key
from histoaudit.core.registry import Registry
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.core.work_queue import WorkQueue
from histoaudit.gateway.access import AccessLog, require_role
from histoaudit.gateway.deletion import delete_slide
from histoaudit.gateway.named_files import require_one_source
from histoaudit.gateway.operations import Operations
from histoaudit.gateway.receiving import receive, require_sha256, upload_status
from histoaudit.v1 import gateway_pb2 as pb
from histoaudit.v1 import gateway_pb2_grpc as rpc

UPLOADS_AT_ONCE = 64
FETCH_BYTES = 1 << 20
MAX_REASON_CHARACTERS = 300


class GatewayServicer(Servicer, rpc.GatewayServiceServicer):
    public = True
    also_serves = ("google.longrunning.Operations",)

    def __init__(self, settings: Settings, owner_only: bool) -> None:
        """`owner_only`: it listens where no other user can reach it, so a caller needs no certificate."""
        super().__init__(settings)
        self._owner_only, self._flow_runs = owner_only, FlowRuns()
        self._operations = Operations(self._own_store, self._flow_runs, settings.unfinished_operations)
        self._uploads = WorkQueue("upload", UPLOADS_AT_ONCE, 0)
        self._access_log = AccessLog(settings.access_log) if settings.access_log else None

    def register(self, server: grpc.Server) -> None:
        rpc.add_GatewayServiceServicer_to_server(self, server)
        operations_pb2_grpc.add_OperationsServicer_to_server(self._operations, server)

    def check_ready(self) -> None:
        super().check_ready()
        self._flow_runs.deployment("ScoreSlide")

    def authorise(self, caller: Caller, method: str) -> None:
        if not (caller.certified or self._owner_only):
            raise UnauthenticatedError(
                "Any user of this machine can reach this port, so the gateway needs a caller's certificate. Start it "
                "with HISTOAUDIT_TLS_DIR (see 'histoaudit certificates'), or with --listen unix:PATH for yourself.",
                "no_certificate",
            )
        require_role(caller, method)

    def finished(self, call: Call, code: str, reason: str) -> None:
        if self._access_log:
            self._access_log.record(call, code, reason)

    def UploadFile(self, request_iterator: Iterator[pb.UploadFileRequest], context: Any) -> pb.UploadFileResponse:
        with self._uploads.turn():
            first = next(request_iterator, pb.UploadFileRequest())
            current_call().notes["file"] = require_sha256(first.sha256)
            chunks = (each.data for each in itertools.chain([first], request_iterator))
            return pb.UploadFileResponse(upload=receive(self._own_store(), first, chunks))

    def GetUpload(self, request: pb.GetUploadRequest, context: Any) -> pb.GetUploadResponse:
        current_call().notes["file"] = require_sha256(request.sha256)
        return pb.GetUploadResponse(upload=upload_status(self._own_store(), request.sha256))

    def ScoreSlide(self, request: pb.ScoreSlideRequest, context: Any) -> Operation:
        def prepare() -> list[str]:
            self._permit(request.model).require_scoring(request.HasField("annotation"), request.all_tissue)
            sources = self._sources_of(request.slide)
            if name := request.slide.archived:
                with in_field("slide.archived"):
                    archived_address(self.settings, current_call().caller.tenant, name)
            return sources

        return self._operations.start("ScoreSlide", request, prepare)

    def ValidateStudy(self, request: pb.ValidateStudyRequest, context: Any) -> Operation:
        return self._operations.start("ValidateStudy", request)

    def StartStudy(self, request: pb.StartStudyRequest, context: Any) -> Operation:
        return self._operations.start("StartStudy", request)

    def AuditTable(self, request: pb.AuditTableRequest, context: Any) -> Operation:
        for field in ("patient", "label", "score"):
            if not getattr(request, field):
                raise InputError(f"Name the table's {field} column.", "invalid_value", field)
        return self._operations.start("AuditTable", request)

    def FetchResult(self, request: pb.FetchResultRequest, context: Any) -> Iterator[pb.FetchResultResponse]:
        operation, started = self._operations.find(request.operation, "operation")
        if (ending := operation.ending()) is None:
            raise RefusedError("The operation is not done. Wait for it.", "operation_running", "operation")
        if (file := ending.files.get(request.name)) is None:
            if started.method == "ScoreSlide" and ending.files and request.name in REGIONAL_FILES:
                remedy = "An administrator can allow it; then score the slide again."
                raise RefusedError(f"{WITHHELD} {remedy}", "not_shown_to_localise", "name")
            names = ", ".join(ending.files) or "none"
            raise NotFoundError(f"The operation has no such file. It has: {names}.", "unknown_result", "name")
        if file.grant:
            file.grant.require_lasting(self._own_store())
        current_call().notes["result"] = operation.store.digest_in(file.key)
        if not operation.store.is_intact(file.key):
            raise RefusedError(
                "The stored result is damaged. Repeat the request with a new id.", "damaged_result", "name"
            )
        for offset in range(0, file.size_bytes, FETCH_BYTES):
            yield pb.FetchResultResponse(data=operation.store.get_range(file.key, offset, FETCH_BYTES))

    def ListModels(self, request: pb.ListModelsRequest, context: Any) -> pb.ListModelsResponse:
        store = self._own_store()
        return pb.ListModelsResponse(models=[model_message(Permit.of(store, each)) for each in Registry(store).all()])

    def RegisterModel(self, request: pb.RegisterModelRequest, context: Any) -> pb.RegisterModelResponse:
        operation, _ = self._operations.find(request.operation, "operation")
        if not (candidates := operation.store.find_json(operation.key("candidates"), Candidates)):
            raise RefusedError("That is not a study that has succeeded. Name one.", "not_a_study", "operation")
        audits = {(each.audit.task, each.audit.model): each for each in candidates.models}
        chosen = [
            each
            for (task, model), each in audits.items()
            if request.task in ("", task) and request.model in ("", model)
        ]
        if len(chosen) != 1:
            names = ", ".join(f"'{task}: {model}'" for task, model in audits)
            raise InputError(f"The study has the audits {names}. Choose one by its task and model.", "unknown_audit")
        with in_field("name"):
            Registry(self._own_store()).put(chosen[0].model_copy(update={"name": request.name}), request.replace)
        return pb.RegisterModelResponse(model=model_message(self._permit(request.name)))

    def AllowModel(self, request: pb.AllowModelRequest, context: Any) -> pb.AllowModelResponse:
        store, allowance = self._own_store(), from_message(request.allowance, Allowance)
        key = allowance_key(store, self._permit(request.model).model)
        if not (allowance.scoring or allowance.heatmaps):
            store.delete(key)
        elif 0 < len(allowance.reason.strip()) <= len(allowance.reason) <= MAX_REASON_CHARACTERS:
            store.put_json(allowance, key)
        else:
            message = f"Say why, in up to {MAX_REASON_CHARACTERS} characters. Predictions will repeat it."
            raise InputError(message, "invalid_value", "allowance.reason")
        current_call().notes["allows"] = " ".join(each for each in ("scoring", "heatmaps") if getattr(allowance, each))
        return pb.AllowModelResponse(model=model_message(self._permit(request.model)))

    def DeleteSlide(self, request: pb.DeleteSlideRequest, context: Any) -> pb.DeleteSlideResponse:
        sources = self._sources_of(request.slide)
        with self.queue.turn():
            return delete_slide(self._own_store(), sources, bool(request.slide.archived), self._flow_runs)

    def _own_store(self) -> Store:
        return self.store_of(current_call().caller.tenant)

    def _permit(self, name: str) -> Permit:
        store = self._own_store()
        with in_field("model"):
            model = Registry(store).get(name)
        current_call().notes["model"] = model.name
        return Permit.of(store, model)

    def _sources_of(self, slide: pb.Slide) -> list[str]:
        require_one_source(slide)
        with in_field("slide.archived"):
            sources = [archived_source(self._own_store(), slide.archived)] if slide.archived else []
        for number, file in enumerate(slide.files):
            with in_field(f"slide.files[{number}]"):
                sources.append(require_sha256(file.sha256))
        current_call().notes["slide"] = sources[0]
        return sources
