"""The gateway's methods. Requests and responses are the messages of gateway.proto, which documents their fields."""

import copy
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from google.longrunning import operations_pb2

from histoaudit.client import transfers
from histoaudit.client.connection import Connection
from histoaudit.client.local_files import slide_files, study_files
from histoaudit.client.operations import AnyResponse, Operation
from histoaudit.core.progress import Monitor, OnProgress, ignore_progress
from histoaudit.v1 import gateway_pb2 as pb

PathLike = str | os.PathLike[str]
UPLOADING = "Uploading"


class Gateway:
    """Safe to share between threads. Errors are those of histoaudit.core.errors, with the gateway's `reason`.

    `tls_dir` holds ca.crt, tls.crt and tls.key. A call is repeated for `patience_s` while the gateway is busy or away.
    """

    def __init__(self, address: str, tls_dir: PathLike | None = None, *, patience_s: float = 300) -> None:
        self._connection = Connection(address, Path(tls_dir) if tls_dir else None, patience_s)
        self._stub, self._call = self._connection.gateway, self._connection.call

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.channel.close()

    def upload(self, path: PathLike, on_progress: OnProgress = ignore_progress) -> pb.File:
        """Resumes an earlier upload of the same bytes, and sends nothing if that was whole."""
        return pb.File(sha256=transfers.upload(self._connection, Path(path), on_progress), name=Path(path).name)

    def upload_slide(self, path: PathLike, monitor: Monitor | None = None) -> pb.Slide:
        """With the files that belong to it, such as the rest of a DICOM series."""
        return pb.Slide(files=self._upload_all(slide_files(path), monitor))

    def upload_study(self, path: PathLike, monitor: Monitor | None = None) -> pb.Study:
        """With the files that it names. A slide that is not on this machine is sought in the tenant's archive."""
        name, files = study_files(Path(path))
        return pb.Study(study_file=name, files=self._upload_all(files, monitor))

    def score_slide(self, request: pb.ScoreSlideRequest) -> Operation[pb.ScoreSlideResponse]:
        return self._start(self._stub.ScoreSlide, request)

    def validate_study(self, request: pb.ValidateStudyRequest) -> Operation[pb.ValidateStudyResponse]:
        return self._start(self._stub.ValidateStudy, request)

    def start_study(self, request: pb.StartStudyRequest) -> Operation[pb.AuditResponse]:
        return self._start(self._stub.StartStudy, request)

    def audit_table(self, request: pb.AuditTableRequest) -> Operation[pb.AuditResponse]:
        return self._start(self._stub.AuditTable, request)

    def operation(self, name: str) -> Operation[AnyResponse]:
        request = operations_pb2.GetOperationRequest(name=name)
        return Operation(self._connection, self._call(self._connection.operations.GetOperation, request))

    def operations(self) -> Iterator[Operation[AnyResponse]]:
        request = operations_pb2.ListOperationsRequest()
        while True:
            page = self._call(self._connection.operations.ListOperations, request)
            yield from (Operation(self._connection, each) for each in page.operations)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def list_models(self) -> list[pb.Model]:
        return list(self._call(self._stub.ListModels, pb.ListModelsRequest()).models)

    def register_model(self, request: pb.RegisterModelRequest) -> pb.Model:
        return self._call(self._stub.RegisterModel, request).model

    def allow_model(self, name: str, allowance: pb.Allowance | None) -> pb.Model:
        """None takes an allowance back."""
        return self._call(self._stub.AllowModel, pb.AllowModelRequest(model=name, allowance=allowance)).model

    def delete_slide(self, slide: pb.Slide) -> pb.DeleteSlideResponse:
        return self._call(self._stub.DeleteSlide, pb.DeleteSlideRequest(slide=slide))

    def _start[Start: (pb.ScoreSlideRequest, pb.ValidateStudyRequest, pb.StartStudyRequest, pb.AuditTableRequest)](
        self, method: Callable[[Start, float], operations_pb2.Operation], request: Start
    ) -> Operation[Any]:
        """Every attempt carries one request id, so that an answer that was lost starts nothing twice."""
        request = copy.deepcopy(request)
        request.request_id = request.request_id or uuid.uuid4().hex
        return Operation(self._connection, self._call(method, request))

    def _upload_all(self, files: Mapping[str, Path], monitor: Monitor | None) -> list[pb.File]:
        monitor, uploaded = monitor or Monitor(), []
        monitor.begin(UPLOADING, len(files))
        for name, path in files.items():
            uploaded.append(pb.File(sha256=self.upload(path, on_progress := monitor.part(UPLOADING)).sha256, name=name))
            on_progress(1, 1)
        return uploaded
