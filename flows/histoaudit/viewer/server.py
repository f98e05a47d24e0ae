"""Serves the viewer on loopback, from a thread."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from histoaudit.core.client import Client
from histoaudit.core.errors import InputError
from histoaudit.viewer.finished_run import FinishedRun
from histoaudit.viewer.routes import LOOPBACK_NAMES, build_app

DRAIN_S = 1


@contextmanager
def serving(run: FinishedRun, client: Client, port: int) -> Iterator[str]:
    """Yields the address, with its token. Port 0 is any that is free."""
    try:
        listener = socket.create_server((LOOPBACK_NAMES[0], port))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Port {port} cannot be used ({error}). Choose another, or leave it out.", "bad_address"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        build_app(run, client, token),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",
        access_log=False,  # every path holds the token
        proxy_headers=False,
        timeout_graceful_shutdown=DRAIN_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="histoaudit-viewer")
    with listener:
        thread.start()
        try:
            yield f"http://{LOOPBACK_NAMES[0]}:{listener.getsockname()[1]}/{token}/"
        finally:
            server.should_exit = True
            client.close()  # or the server would wait for every call that is under way
            thread.join()
