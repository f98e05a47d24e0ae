"""Keeps patients' slides from other users of the machine, from other web pages, and out of caches and logs."""

import logging
import secrets
import traceback

from starlette.datastructures import MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADERS = {
    # OpenSeadragon adds a style element, and decodes images in a worker made from a blob.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; worker-src blob:; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger("histoaudit")


class Guard:
    """Every path starts with the token."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        allowed = secrets.compare_digest(scope["path"].removeprefix("/").partition("/")[0].encode(), self._token)
        app = self._app if allowed else PlainTextResponse("Open the whole address that 'histoaudit view' printed.", 403)
        try:
            await app(scope, receive, send_with_headers)
        except Exception as error:
            # The message may name a file or a patient, so the log gets only the type and the frames.
            log.error("%s in the viewer:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
