"""Calls the six services. A request's type decides where it goes."""

from collections.abc import Mapping
from typing import Any, Self

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message

from histoaudit.core.errors import HistoauditError, UnavailableError
from histoaudit.core.messages import ERROR_BY_STATUS, REASON_METADATA_KEY
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.core.settings import ServiceName
from histoaudit.v1.common_pb2 import Output

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a lab's http_proxy must not see these calls
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class Client:
    def __init__(self, addresses: Mapping[ServiceName, str]) -> None:
        self._addresses = {f"{name.title()}Service": address for name, address in addresses.items()}
        self._channels = {
            address: grpc.insecure_channel(address, CHANNEL_OPTIONS) for address in set(addresses.values())
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are under way."""
        for channel in self._channels.values():
            channel.close()

    def call(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        (service,) = request.DESCRIPTOR.file.services_by_name.values()
        method: Any = service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
        address = self._addresses[service.name]
        send: grpc.UnaryStreamMultiCallable[Message, Any] = self._channels[address].unary_stream(
            f"/{service.full_name}/{method.name}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        output: Output | None = None
        try:
            for response in send(request):
                if response.HasField("output"):
                    output = response.output
                else:
                    on_progress(response.progress.done, response.progress.total)
        except grpc.RpcError as error:
            raise _as_error(error, f"{service.name} at {address}") from None
        if output is None:
            raise HistoauditError(f"{service.name} at {address} ended a call without an output.", "internal")
        return output


def _as_error(error: grpc.RpcError, peer: str) -> HistoauditError:
    metadata: Any = error.trailing_metadata() or ()
    if reason := dict(metadata).get(REASON_METADATA_KEY):
        return ERROR_BY_STATUS[error.code()](error.details() or "", reason)
    kind = UnavailableError if error.code() is grpc.StatusCode.UNAVAILABLE else HistoauditError
    return kind(
        f"{peer} did not answer ({error.code().name}). Check that 'histoaudit serve' runs it there.",
        "service_unavailable",
    )
