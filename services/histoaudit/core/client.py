"""Calls the six services. A request's type decides where it goes."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import message_factory
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from histoaudit.core.addresses import is_socket, require_protected, split_addresses
from histoaudit.core.calls import REQUEST_ID_METADATA_KEY, STARTED_METADATA_KEY, WAIT_METADATA_KEY, current_call
from histoaudit.core.errors import BusyError, CallCancelledError, HistoauditError, UnavailableError
from histoaudit.core.logs import log_event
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
LOG_WAIT_EVERY_S = 60
LOST_AT_WORK = "service_lost"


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
        named = [each for listed in addresses.values() for each in split_addresses(listed)]
        for address in named:
            require_protected(address, tls_dir)
        if tls_dir and not all(map(is_socket, named)):
            read_credentials(tls_dir)  # bad ones are refused now, and not at the first call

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
        for name, replicas in self._replicas.items():
            self._at_any(replicas, partial(_require_ready, name))

    def count_replicas(self, request: Message) -> int:
        return max(len(self._replicas_for(request)), 1)

    def call(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Goes to an idle replica, or else to the first that has room.

        Takes the current call's request id and deadline along, and is cancelled with it.
        """
        replicas, wait = self._replicas_for(request), _Wait(request)
        send = partial(self._send, request, on_progress)
        if replicas.is_one_server:
            return self._at_any(replicas, partial(send, None))
        while True:
            if output := _at_idle(replicas, partial(send, 0)):
                return output
            # Waiting in a queue, and not between tries, gives each caller its turn at a replica that frees up.
            if output := self._at_any(replicas, partial(_if_its_turn_comes, partial(send, TURN_WAIT_MS))):
                return output
            wait.log_if_long()

    def call_when_free(self, request: Message, on_progress: OnProgress = ignore_progress) -> Output:
        """Waits out full queues, however long that takes: one training may hold a service for hours."""
        pauses, wait = pauses_s(), _Wait(request)
        while True:
            with suppress(BusyError):
                return self.call(request, on_progress)
            wait.log_if_long()
            current_call().sleep(next(pauses))

    def _replicas_for(self, request: Message) -> Replicas:
        return self._replicas[_method_of(request).containing_service.full_name]

    def _at_any[Result](self, replicas: Replicas, attempt: Callable[[Replica], Result]) -> Result:
        """Passes over the replicas that are away or full. That one is busy counts for more than that one is away."""
        self._require_wanted()
        failure = UnavailableError(f"{replicas.listed}: no server has that name. Check it.", "service_unavailable")
        with closing(replicas.each()) as candidates:
            for replica in candidates:
                try:
                    return attempt(replica)
                except UnavailableError as error:
                    if error.reason == LOST_AT_WORK:
                        raise
                    failure = failure if isinstance(failure, BusyError) else error
        raise failure

    def _send(self, request: Message, on_progress: OnProgress, wait_ms: int | None, replica: Replica) -> Output:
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


class _Wait:
    def __init__(self, request: Message) -> None:
        self._method = _method_of(request).name
        self._began_at = self._logged_at = time.monotonic()

    def log_if_long(self) -> None:
        if (now := time.monotonic()) - self._logged_at >= LOG_WAIT_EVERY_S:
            self._logged_at = now
            log_event("replicas_busy", method=self._method, seconds=round(now - self._began_at))


def _at_idle(replicas: Replicas, send: Callable[[Replica], Output]) -> Output | None:
    """None if every replica is at work or away."""
    with closing(replicas.each(only_unused=True)) as candidates:
        for replica in candidates:
            try:
                return send(replica)
            except UnavailableError as error:
                if error.reason == LOST_AT_WORK:
                    raise
    return None


def _if_its_turn_comes(send: Callable[[Replica], Output], replica: Replica) -> Output | None:
    try:
        return send(replica)
    except BusyError as error:
        if error.reason == NO_TURN:
            return None
        raise


def _require_ready(service: str, replica: Replica) -> None:
    require_serving(replica.channel, service, f"{service} at {replica.address}")


def _method_of(request: Message) -> Any:
    (service,) = request.DESCRIPTOR.file.services_by_name.values()
    return service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
