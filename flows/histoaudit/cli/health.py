"""`histoaudit health`: the probe of containers. It runs every few seconds, so it imports only gRPC and the settings."""

from typing import Annotated

import typer


def health(
    address: Annotated[
        str | None, typer.Argument(metavar="[HOST:PORT]", help="Or unix:PATH. By default HISTOAUDIT_HEALTH_LISTEN.")
    ] = None,
    liveness: Annotated[bool, typer.Option("--liveness", help="Ask only whether the process answers.")] = False,
) -> None:
    """Exit with 0 if a server is able to work, and with 1 if not."""
    from histoaudit.core.client import open_channel, require_serving
    from histoaudit.core.errors import InputError
    from histoaudit.core.health import LIVENESS
    from histoaudit.core.settings import load_settings

    settings = load_settings()
    if not (address := address or settings.health_listen):
        raise InputError("Give the server's address, or set HISTOAUDIT_HEALTH_LISTEN as it has it.", "bad_address")
    with open_channel(address, None if address == settings.health_listen else settings.tls_dir) as channel:
        require_serving(channel, LIVENESS if liveness else "", f"The server at {address}")
    print("SERVING")
