"""Starts services: for `histoaudit serve`, or inside a run that names no address for them."""

import importlib
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from histoaudit.core.addresses import require_protected
from histoaudit.core.client import Client
from histoaudit.core.server import serving
from histoaudit.core.settings import SERVICES, ServiceName, Settings

MAX_SOCKET_FOLDER_CHARACTERS = 70  # a socket's whole path may have about 100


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


@contextmanager
def connect(settings: Settings) -> Iterator[Client]:
    """A client of all six services. Those without an address run here, behind a private Unix socket."""
    addresses = settings.addresses()
    with ExitStack() as stack:
        if embedded := [name for name in SERVICES if name not in addresses]:
            parent = None if len(tempfile.gettempdir()) <= MAX_SOCKET_FOLDER_CHARACTERS else "/tmp"
            private_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="histoaudit-", dir=parent))
            address = stack.enter_context(serve(embedded, f"unix:{private_folder}/grpc", settings))
            addresses |= dict.fromkeys(embedded, address)
        yield stack.enter_context(Client(addresses, settings.tls_dir))
