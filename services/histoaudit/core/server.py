"""A gRPC server with health and reflection: on this machine only, or behind mutual TLS."""

import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from histoaudit.core import health
from histoaudit.core.addresses import cannot_listen, is_local, is_socket, require_protected
from histoaudit.core.calls import Caller
from histoaudit.core.errors import InputError
from histoaudit.core.files import PRIVATE_FILE
from histoaudit.core.interceptor import CallInterceptor, Identify
from histoaudit.core.logs import log_event
from histoaudit.core.metrics import serving_metrics
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.tls import read_credentials

UNQUEUED_CALLS = 256  # health, status and the like, beside the calls that the services' queues hold
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_time_ms", 60_000),  # finds a caller that vanished, so that its work stops
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


@contextmanager
def serving(servicers: Mapping[str, Servicer], listen: str, grace_s: float = 0) -> Iterator[str]:
    """Serve until the block ends, then drain. Yields the address, with the real port if 0 was asked for.

    A Unix socket is its owner's alone. It has no TLS, and opens none of the settings' further addresses.
    """
    settings = next(iter(servicers.values())).settings
    require_protected(listen, settings.tls_dir)
    by_name = {
        full_name: servicer
        for name, servicer in servicers.items()
        for full_name in (f"histoaudit.v1.{name.title()}Service", *servicer.also_serves)
    }
    tls_dir = None if is_socket(listen) else settings.tls_dir
    interceptor = CallInterceptor(by_name, _by_certificate(settings) if tls_dir else _as_local, is_socket(listen))
    status = health.Health({name: servicer.check_ready for name, servicer in by_name.items()})
    server = _server(status, by_name, sum(each.queue.capacity for each in servicers.values()), [interceptor])
    for servicer in servicers.values():
        servicer.register(server)
    with ExitStack() as stack:
        if not is_socket(listen):
            _open_monitoring(stack, settings, status, by_name)
        address = stack.enter_context(_listening(server, listen, tls_dir, grace_s))
        stack.callback(status.drain)
        log_event("serving", address=address, services=list(by_name), tls=bool(tls_dir))
        yield address
        log_event("draining", grace_s=grace_s)


def stop_signal() -> threading.Event:
    """Set by SIGTERM or Ctrl-C, which then no longer end the process."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _server(
    status: health.Health, names: Iterable[str], queued_calls: int, interceptors: list[grpc.ServerInterceptor]
) -> grpc.Server:
    # A thread for each call that is let in: the executor's own queue has no bound and heeds no deadline.
    calls = queued_calls + UNQUEUED_CALLS
    server = grpc.server(
        ThreadPoolExecutor(calls), interceptors=interceptors, options=SERVER_OPTIONS, maximum_concurrent_rpcs=calls
    )
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


def _open_monitoring(stack: ExitStack, settings: Settings, status: health.Health, names: Iterable[str]) -> None:
    if listen := settings.metrics_listen:
        stack.enter_context(serving_metrics(listen, settings.tls_dir))
    # gRPC's Python server cannot make a client's certificate optional, so probes without one get their own port.
    if listen := settings.health_listen:
        if not is_local(listen):
            raise InputError(f"HISTOAUDIT_HEALTH_LISTEN={listen} has no TLS. Use 127.0.0.1:PORT.", "not_loopback")
        stack.enter_context(_listening(_server(status, names, 0, []), listen, None, 0))


@contextmanager
def _listening(server: grpc.Server, listen: str, tls_dir: Path | None, grace_s: float) -> Iterator[str]:
    try:
        port = server.add_secure_port(listen, _mutual_tls(tls_dir)) if tls_dir else server.add_insecure_port(listen)
    except RuntimeError:
        raise cannot_listen(listen) from None
    if is_socket(listen):
        Path(listen.removeprefix("unix:")).chmod(PRIVATE_FILE)
    server.start()
    try:
        yield listen if is_socket(listen) else f"{listen.rpartition(':')[0]}:{port}"
    finally:
        server.stop(grace_s).wait()


def _mutual_tls(tls_dir: Path) -> grpc.ServerCredentials:
    own = read_credentials(tls_dir)
    return grpc.ssl_server_credentials([(own.key, own.certificate)], own.authority, require_client_auth=True)


def _by_certificate(settings: Settings) -> Identify:
    from histoaudit.core.certificates import caller_in  # a run without TLS is spared the import

    def identify(context: grpc.ServicerContext, servicer: Servicer) -> Caller:
        peer: Any = context.auth_context()
        return caller_in(peer["x509_pem_cert"][0], settings.revoked_certificates)

    return identify


def _as_local(context: grpc.ServicerContext, servicer: Servicer) -> Caller:
    if servicer.public:
        return Caller("local", "administer", servicer.settings.tenant, certified=False)
    return Caller("local", "service", "", certified=False)
