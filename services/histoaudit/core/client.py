"""Calls the six services. A request's type decides where it goes."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from histoaudit.core.addresses import is_socket, require_protected
from histoaudit.core.calls import REQUEST_ID_METADATA_KEY, current_call
from histoaudit.core.errors import BusyError, CallCancelledError, HistoauditError, UnavailableError
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.core.settings import ServiceName
from histoaudit.core.statuses import error_of_call
from histoaudit.core.tls import read_credentials
from histoaudit.v1.common_pb2 import Output

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a lab's http_proxy must not see these calls
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.keepalive_time_ms", 60_000),  # finds a server that vanished in the middle of a call
    ("grpc.http2.max_pings_without_data", 0),
]
HEALTH_TIMEOUT_S = 10
FIRST_BACKOFF_S, LAST_BACKOFF_S = 0.25, 5.0


def open_channel(address: str, tls_dir: Path | None = None) -> grpc.Channel:
    """With mutual TLS if there are certificates. Without them, nothing is sent off this machine."""
    require_protected(address, tls_dir)
    if tls_dir is None or is_socket(address):
        return grpc.insecure_channel(address, CHANNEL_OPTIONS)
    own = read_credentials(tls_dir)
    credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
    return grpc.secure_channel(address, credentials, CHANNEL_OPTIONS)


def require_serving(channel: grpc.Channel, service: str, peer: str) -> None:
    try:
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service), HEALTH_TIMEOUT_S
        )
    except grpc.RpcError as error:
        raise error_of_call(error, peer) from None
    if response.status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(f"{peer} is not ready. Its log says why.", "service_not_ready")


class Client:
    def __init__(self, addresses: Mapping[ServiceName, str], tls_dir: Path | None = None) -> None:
        self._addresses = {f"histoaudit.v1.{name.title()}Service": address for name, address in addresses.items()}
        self._channels = {address: open_channel(address, tls_dir) for address in set(addresses.values())}
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are under way."""
        self._closed = True
        for channel in self._channels.values():
            channel.close()

    def check_ready(self) -> None:
        for service, address in self._addresses.items():
            require_serving(self._channels[address], service, f"{service} at {address}")

    def call(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Takes the current call's request id and deadline along, and is cancelled with it."""
        (service,) = request.DESCRIPTOR.file.services_by_name.values()
        method: Any = service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
        address, call = self._addresses[service.full_name], current_call()
        self._require_wanted()
        send: grpc.UnaryStreamMultiCallable[Message, Any] = self._channels[address].unary_stream(
            f"/{service.full_name}/{method.name}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        responses: Any = send(request, call.remaining_s(), ((REQUEST_ID_METADATA_KEY, call.request_id),))
        output: Output | None = None
        try:
            with call.on_end(responses.cancel):
                for response in responses:
                    if response.HasField("output"):
                        output = response.output
                    else:
                        on_progress(response.progress.done, response.progress.total)
        except grpc.RpcError as error:
            self._require_wanted()
            raise error_of_call(error, f"{service.name} at {address}") from None
        finally:
            responses.cancel()
        if output is None:
            raise HistoauditError(f"{service.name} at {address} ended a call without an output.", "internal")
        return output

    def call_when_free(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Waits out a full queue, however long that takes: one training may hold a service for hours."""
        longest_s = FIRST_BACKOFF_S
        while True:
            try:
                return self.call(request, on_progress)
            except BusyError:
                current_call().sleep(random.uniform(longest_s / 2, longest_s))
                longest_s = min(2 * longest_s, LAST_BACKOFF_S)

    def _require_wanted(self) -> None:
        current_call().raise_if_ended()
        if self._closed:
            raise CallCancelledError("The call was cancelled.", "cancelled")
