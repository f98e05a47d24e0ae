"""Long work on the gateway."""

from collections.abc import Callable
from pathlib import Path

from google.longrunning import operations_pb2
from google.protobuf.duration_pb2 import Duration

from histoaudit.client.connection import Connection
from histoaudit.client.transfers import download, path_in
from histoaudit.core.errors import NotFoundError
from histoaudit.core.progress import Monitor, OnProgress
from histoaudit.core.statuses import error_in
from histoaudit.v1 import gateway_pb2 as pb

AnyResponse = pb.ScoreSlideResponse | pb.ValidateStudyResponse | pb.AuditResponse
RESPONSE_TYPES: dict[str, Callable[[bytes], AnyResponse]] = {
    kind.DESCRIPTOR.full_name: kind.FromString
    for kind in (pb.ScoreSlideResponse, pb.ValidateStudyResponse, pb.AuditResponse)
}
PROGRESS_EVERY_S = 2
STEP_PARTS = 1000


class Operation[Response: AnyResponse]:
    """It goes on whether or not anyone waits. `Gateway.operation` finds it again by its name."""

    def __init__(self, connection: Connection, latest: operations_pb2.Operation) -> None:
        self._connection, self._latest = connection, latest
        self.name: str = latest.name

    @property
    def metadata(self) -> pb.OperationMetadata:
        """As last heard."""
        return pb.OperationMetadata.FromString(self._latest.metadata.value)

    def result(self, monitor: Monitor | None = None) -> Response:
        """Waits for it, and raises its error if it failed or was cancelled."""
        monitor, steps = monitor or Monitor(), dict[str, OnProgress]()
        request = operations_pb2.WaitOperationRequest(name=self.name, timeout=Duration(seconds=PROGRESS_EVERY_S))
        while not self._latest.done:
            self._latest = self._connection.call(self._connection.operations.WaitOperation, request)
            if (step := self.metadata.step) and step not in steps:
                for earlier in steps.values():
                    earlier(1, 1)
                monitor.begin(step, 1)
                steps[step] = monitor.part(step)
            if step:
                steps[step](round(self.metadata.step_share * STEP_PARTS), STEP_PARTS)
        if self._latest.HasField("error"):
            raise error_in(self._latest.error)
        for each in steps.values():
            each(1, 1)
        packed = self._latest.response
        return RESPONSE_TYPES[packed.TypeName()](packed.value)  # type: ignore[return-value]

    def fetch(self, name: str, path: Path) -> None:
        """Writes one of the result's files, whole or not at all."""
        files = {file.name: file for file in self.result().files}
        if name not in files:
            raise NotFoundError(f"{self.name} has no file '{name}'. It has {', '.join(files)}.", "unknown_file")
        download(self._connection, self.name, files[name], path)

    def fetch_all(self, folder: Path) -> list[Path]:
        paths = {file.name: path_in(folder, file.name) for file in self.result().files}
        for name, path in paths.items():
            self.fetch(name, path)
        return list(paths.values())

    def cancel(self) -> None:
        request = operations_pb2.CancelOperationRequest(name=self.name)
        self._connection.call(self._connection.operations.CancelOperation, request)

    def delete(self) -> None:
        """With its results."""
        request = operations_pb2.DeleteOperationRequest(name=self.name)
        self._connection.call(self._connection.operations.DeleteOperation, request)
