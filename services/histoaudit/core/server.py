"""A gRPC server with health checks and reflection, on this machine only."""

import ipaddress
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from histoaudit.core.errors import InputError
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import ServiceName

HANDLER_THREADS = 128  # handlers only wait for the work, which each service bounds itself


@contextmanager
def serving(servicers: Mapping[ServiceName, Servicer], listen: str, grace_s: float = 0) -> Iterator[str]:
    """Serve until the block ends. Yields the address, with the real port if 0 was asked for."""
    require_local(listen)
    server = grpc.server(ThreadPoolExecutor(HANDLER_THREADS), options=[("grpc.so_reuseport", 0)])
    status = health.HealthServicer()
    names = [f"histoaudit.v1.{name.title()}Service" for name in servicers]
    for name, servicer in zip(names, servicers.values(), strict=True):
        servicer.register(server)
        status.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(f"Cannot listen on {listen}. Choose a free port.", "address_in_use") from None
    server.start()
    try:
        yield listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}"
    finally:
        status.enter_graceful_shutdown()
        server.stop(grace_s).wait()


def require_local(address: str) -> None:
    if address.startswith("unix:"):
        return
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise InputError(f"'{address}' is not HOST:PORT, such as 127.0.0.1:50051.", "bad_address")
    try:
        local = host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        local = False
    if not local:
        raise InputError(
            f"{address} is not a loopback address. The services have no TLS or authentication, so they "
            "listen on this machine only. Use 127.0.0.1:PORT or unix:PATH.",
            "not_loopback",
        )
