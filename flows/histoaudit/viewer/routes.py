"""The viewer's addresses. They hold numbers only, never a name or a path."""

import asyncio
import io
import itertools
from collections.abc import Awaitable, Callable, Iterator, Sized
from functools import lru_cache
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from histoaudit.core.client import Client
from histoaudit.core.errors import HistoauditError
from histoaudit.core.repair import repairing
from histoaudit.viewer import documents, exports
from histoaudit.viewer.finished_run import FinishedRun, RunSlide
from histoaudit.viewer.guard import Guard
from histoaudit.viewer.layers import Layers

LOOPBACK_NAMES = ("127.0.0.1", "localhost")
STATIC = Path(__file__).with_name("static")
JPEG_QUALITY = 90
HALVINGS = range(32)
FEATURES_PER_SEND = 256


def build_app(run: FinishedRun, client: Client, token: str) -> ASGIApp:
    serve, layers = Endpoints(run, client), "/audits/{audit:int}/slides/{slide:int}"
    routes = [
        Route("/run", serve.run),
        Route("/audits/{audit:int}", serve.summaries),
        Route(layers + "/slide", serve.slide),
        Route(layers + "/slide/image/{halvings:int}/{column:int}/{row:int}", serve.piece),
        Route(layers, serve.layers),
        Route(layers + "/batches/{batch:int}", _one_at_a_time(serve.batch)),
        Route(layers + "/tiles/{tile:int}/saliency/{positive:int}", _one_at_a_time(serve.saliency)),
        Route(layers + "/nuclei/{block:int}", _one_at_a_time(serve.nuclei)),
        Route(layers + "/heatmap.geojson", serve.heatmap_file),
        Route(layers + "/nuclei.geojson", serve.nuclei_file),
        Mount("/", StaticFiles(directory=STATIC, html=True)),
    ]
    app = Starlette(routes=[Mount("/{token}", routes=routes)], exception_handlers={HistoauditError: _explain})
    return Guard(TrustedHostMiddleware(app, LOOPBACK_NAMES), token)


class Endpoints:
    def __init__(self, run: FinishedRun, client: Client) -> None:
        self._run = run
        self._open_layers = lru_cache(4)(lambda audit, slide: Layers(run, client, audit, slide))

    def run(self, request: Request) -> Response:
        return JSONResponse(documents.run_document(self._run))

    def summaries(self, request: Request) -> Response:
        return JSONResponse(documents.summaries_document(self._run, _number(request, "audit", self._run.result.audits)))

    def slide(self, request: Request) -> Response:
        slide = self._slide(request)
        slide.file  # noqa: B018  (a slide that cannot be shown fails here, with its reason)
        return JSONResponse(documents.slide_document(slide))

    def piece(self, request: Request) -> Response:
        file, halvings = self._slide(request).file, _number(request, "halvings", HALVINGS)
        columns, rows = file.pyramid.pieces(halvings)
        image = file.pyramid.piece(halvings, _number(request, "column", columns), _number(request, "row", rows))
        image.save(buffer := io.BytesIO(), "jpeg", quality=JPEG_QUALITY, subsampling=0)
        return Response(buffer.getvalue(), media_type="image/jpeg")

    def layers(self, request: Request) -> Response:
        return JSONResponse(documents.layers_document(self._layers(request)))

    def batch(self, request: Request) -> Response:
        layers = self._layers(request)
        return JSONResponse(documents.batch_document(layers, _number(request, "batch", layers.batches)))

    def saliency(self, request: Request) -> Response:
        layers, positive = self._layers(request), bool(_number(request, "positive", (False, True)))
        return JSONResponse(documents.saliency_document(layers, _number(request, "tile", layers.labels), positive))

    def nuclei(self, request: Request) -> Response:
        layers = self._layers(request)
        return JSONResponse(documents.nuclei_document(layers, _number(request, "block", layers.blocks)))

    def heatmap_file(self, request: Request) -> Response:
        return _download(exports.heatmap_geojson(self._layers(request)))

    def nuclei_file(self, request: Request) -> Response:
        layers = self._layers(request)
        if layers.why_no_nuclei:
            raise HTTPException(404, layers.why_no_nuclei)
        return _download(exports.nuclei_geojson(layers))

    def _slide(self, request: Request) -> RunSlide:
        audit = _number(request, "audit", self._run.result.audits)
        return self._run.slide(audit, _number(request, "slide", self._run.slides))

    def _layers(self, request: Request) -> Layers:
        audit = _number(request, "audit", self._run.result.audits)
        return self._open_layers(audit, _number(request, "slide", self._run.slides))


def _one_at_a_time(endpoint: Callable[[Request], Response]) -> Callable[[Request], Awaitable[Response]]:
    """A request whose page has moved on is dropped, so that leafing through slides leaves no backlog."""
    turn = asyncio.Lock()

    async def in_turn(request: Request) -> Response:
        async with turn:
            return (
                Response(None, 204)
                if await request.is_disconnected()
                else await run_in_threadpool(repairing, lambda: endpoint(request))
            )

    return in_turn


def _number(request: Request, name: str, choices: Sized) -> int:
    number: int = request.path_params[name]
    if number >= len(choices):
        raise HTTPException(404, f"There is no such {name}.")
    return number


def _download(parts: Iterator[bytes]) -> Response:
    """The page names the file, so that no user's text goes into a header."""
    chunks = map(b"".join, itertools.batched(parts, FEATURES_PER_SEND, strict=False))
    return StreamingResponse(chunks, headers={"Content-Disposition": "attachment"}, media_type="application/geo+json")


def _explain(request: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 409)
