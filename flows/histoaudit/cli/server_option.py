"""`histoaudit --server ADDRESS`: which gateway does the work, if any."""

from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from histoaudit.core.errors import InputError

if TYPE_CHECKING:
    from histoaudit.client import Gateway

REMOTE_COMMANDS = ("check", "run", "scores", "predict", "models", "operations", "delete")

SERVER: ContextVar[tuple[str, Path | None] | None] = ContextVar("server", default=None)  # with its certificates


def choose_server(address: str | None, tls_dir: Path | None, command: str | None) -> None:
    if tls_dir and address is None:
        raise InputError("--tls-dir goes with --server. For anything else, set HISTOAUDIT_TLS_DIR.", "no_server")
    SERVER.set(None if address is None else (address, tls_dir))
    if command not in REMOTE_COMMANDS:
        require_no_server(f"'{command}'")


def has_server() -> bool:
    return SERVER.get() is not None


def require_no_server(what: str) -> None:
    if has_server():
        raise InputError(f"{what} works only on this machine. Leave out --server.", "local_only")


def open_gateway() -> Gateway:
    if (server := SERVER.get()) is None:
        raise InputError("This command needs a gateway. Put --server ADDRESS before it.", "no_server")
    from histoaudit.client import Gateway
    from histoaudit.core.settings import load_settings

    address, tls_dir = server
    return Gateway(address, tls_dir or load_settings().tls_dir)
