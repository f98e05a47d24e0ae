"""Calls the six services. A request's type decides where it goes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from histoaudit.core.addresses import is_socket, require_protected, split_addresses
from histoaudit.core.calls import REQUEST_ID_METADATA_KEY, STARTED_METADATA_KEY, WAIT_METADATA_KEY, current_call
from histoaudit.core.errors import BusyError, CallCancelledError, HistoauditError, UnavailableError
from histoaudit.core.patience import pauses_s
from histoaudit.core.progress import OnProgress, ignore_progress
from histoaudit.core.replicas import Replica, Replicas
from histoaudit.core.settings import ServiceName
from histoaudit.core.statuses import error_of_call
from histoaudit.core.tls import read_credentials
from histoaudit.core.work_queue import NO_TURN
from histoaudit.v1.common_pb2 import Output

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # a lab's http_proxy must not see these calls
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.keepalive_time_ms", 60_000),  # finds a server that vanished in the middle of a call
    ("grpc.http2.max_pings_without_data", 0),
]
HEALTH_TIMEOUT_S = 10
CONNECT_TIMEOUT_MS = 5000  # a replica whose machine is gone refuses nothing
TURN_WAIT_MS = 2000  # in one replica's queue, before the others are asked again
LOST_AT_WORK = "service_lost"

Result = TypeVar("Result")


def open_channel(address: str, tls_dir: Path | None = None, options: Sequence[tuple[str, Any]] = ()) -> grpc.Channel:
    """With mutual TLS if there are certificates. Without them, nothing is sent off this machine."""
    require_protected(address, tls_dir)
    if tls_dir is None or is_socket(address):
        return grpc.insecure_channel(address, [*CHANNEL_OPTIONS, *options])
    own = read_credentials(tls_dir)
    credentials = grpc.ssl_channel_credentials(own.authority, own.key, own.certificate)
    return grpc.secure_channel(address, credentials, [*CHANNEL_OPTIONS, *options])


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
        """An address may be a name with several replicas behind it, or a list with commas."""
        for address in (each for listed in addresses.values() for each in split_addresses(listed)):
            open_channel(address, tls_dir).close()  # a bad address or certificate is refused now

        def connect(address: str, as_listed: str) -> grpc.Channel:
            authority = [] if address == as_listed else [("grpc.default_authority", as_listed)]
            return open_channel(address, tls_dir, [("grpc.min_reconnect_backoff_ms", CONNECT_TIMEOUT_MS), *authority])

        shared = {listed: Replicas(listed, connect) for listed in addresses.values()}
        self._replicas = {f"histoaudit.v1.{name.title()}Service": shared[listed] for name, listed in addresses.items()}
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the calls that are under way."""
        self._closed = True
        for replicas in self._replicas.values():
            replicas.close()

    def check_ready(self) -> None:
        """One ready replica of each service is enough."""
        for name in self._replicas:
            self._require_ready(name)

    def count_replicas(self, request: Message) -> int:
        return max(len(self._replicas[_method_of(request).containing_service.full_name]), 1)

    def call(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Goes to an idle replica, or else to the first that has room.

        Takes the current call's request id and deadline along, and is cancelled with it.
        """
        name = _method_of(request).containing_service.full_name

        def send(wait_ms: int | None) -> Output:
            return self._at_any(name, lambda each: self._send(each, request, on_progress, wait_ms), wait_ms == 0)

        if self._replicas[name].is_one_server:
            return send(None)
        while True:
            try:
                return send(0)
            except UnavailableError as error:
                if error.reason == LOST_AT_WORK:
                    raise
            try:
                # Waiting in a queue, and not between tries, gives each caller its turn at a replica that frees up.
                return send(TURN_WAIT_MS)
            except BusyError as error:
                if error.reason != NO_TURN:
                    raise

    def call_when_free(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Waits out full queues, however long that takes: one training may hold a service for hours."""
        pauses = pauses_s()
        while True:
            with suppress(BusyError):
                return self.call(request, on_progress)
            current_call().sleep(next(pauses))

    def _require_ready(self, name: str) -> None:
        self._at_any(name, lambda replica: require_serving(replica.channel, name, f"{name} at {replica.address}"))

    def _at_any(self, name: str, attempt: Callable[[Replica], Result], only_unused: bool = False) -> Result:
        """Passes over the replicas that are away or full. That one is busy counts for more than that one is away."""
        self._require_wanted()
        replicas = self._replicas[name]
        failure = UnavailableError(f"{replicas.listed}: no server has that name. Check it.", "service_unavailable")
        with closing(replicas.each(only_unused)) as candidates:
            for replica in candidates:
                try:
                    return attempt(replica)
                except UnavailableError as error:
                    if error.reason == LOST_AT_WORK or (error.reason == NO_TURN and not only_unused):
                        raise
                    failure = failure if isinstance(failure, BusyError) else error
        raise failure

    def _send(self, replica: Replica, request: Message, on_progress: OnProgress, wait_ms: int | None) -> Output:
        method, call = _method_of(request), current_call()
        service = method.containing_service
        output: Output | None = None
        peer = f"{service.name} at {replica.address}"
        self._require_wanted()
        send: grpc.UnaryStreamMultiCallable[Message, Any] = replica.channel.unary_stream(
            f"/{service.full_name}/{method.name}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        limit = () if wait_ms is None else ((WAIT_METADATA_KEY, str(wait_ms)),)
        responses: Any = send(request, call.remaining_s(), ((REQUEST_ID_METADATA_KEY, call.request_id), *limit))
        try:
            with call.on_end(responses.cancel):
                for response in responses:
                    if response.HasField("output"):
                        output = response.output
                    else:
                        on_progress(response.progress.done, response.progress.total)
        except grpc.RpcError as failure:
            self._require_wanted()
            error = error_of_call(failure, peer)
            if error.reason == "service_unavailable" and STARTED_METADATA_KEY in dict(responses.initial_metadata()):
                message = f"{peer} stopped in the middle of {method.name}. Check its log and its memory."
                raise UnavailableError(message, LOST_AT_WORK) from None
            raise error from None
        finally:
            responses.cancel()
        if output is None:
            raise HistoauditError(f"{peer} ended a call without an output.", "internal")
        return output

    def _require_wanted(self) -> None:
        current_call().raise_if_ended()
        if self._closed:
            raise CallCancelledError("The call was cancelled.", "cancelled")


def _method_of(request: Message) -> Any:
    (service,) = request.DESCRIPTOR.file.services_by_name.values()
    return service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
