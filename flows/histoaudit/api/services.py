"""Starts services: for `histoaudit serve`, or inside a run that names no address for them."""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from histoaudit.core.addresses import is_socket, require_protected
from histoaudit.core.calls import Call
from histoaudit.core.client import Client
from histoaudit.core.patience import patiently
from histoaudit.core.scratch import temporary_folder
from histoaudit.core.server import serving
from histoaudit.core.settings import SERVICES, ServiceName, Settings

MAX_SOCKET_FOLDER_CHARACTERS = 70  # a socket's whole path may have about 100
FIRST_ANSWER_WITHIN_S = 30


def serve(
    names: Sequence[ServiceName], listen: str, settings: Settings, grace_s: float = 0
) -> AbstractContextManager[str]:
    """Only the named services are imported, so that the others' dependencies may be absent."""
    require_protected(listen, settings.tls_dir)
    classes = {
        name: getattr(importlib.import_module(f"histoaudit.{name}.servicer"), f"{name.title()}Servicer")
        for name in names
    }
    return serving({name: servicer(settings) for name, servicer in classes.items()}, listen, grace_s)


def serve_gateway(listen: str, settings: Settings, grace_s: float = 0) -> AbstractContextManager[str]:
    from histoaudit.gateway.servicer import GatewayServicer

    require_protected(listen, settings.tls_dir)
    return serving({"gateway": GatewayServicer(settings, owner_only=is_socket(listen))}, listen, grace_s)


@contextmanager
def private_socket() -> Iterator[str]:
    parent = None if len(tempfile.gettempdir()) <= MAX_SOCKET_FOLDER_CHARACTERS else "/tmp"
    with temporary_folder(parent) as folder:
        yield f"unix:{folder}/grpc"


def require_remote_services(settings: Settings) -> None:
    """A wrong address or certificate must not be waited for as long as a service that has gone away."""
    with (
        Client(settings.addresses(), settings.tls_dir) as client,
        Call(patience_s=min(settings.patience_s, FIRST_ANSWER_WITHIN_S)).active(),
    ):
        patiently(client.check_ready)


@contextmanager
def connect(settings: Settings) -> Iterator[Client]:
    """A client of all six services. Those without an address run here, behind a private Unix socket."""
    addresses = settings.addresses()
    with ExitStack() as stack:
        if embedded := [name for name in SERVICES if name not in addresses]:
            address = stack.enter_context(serve(embedded, stack.enter_context(private_socket()), settings))
            addresses |= dict.fromkeys(embedded, address)
        yield stack.enter_context(Client(addresses, settings.tls_dir))
