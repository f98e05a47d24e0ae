"""`histoaudit serve`."""

from contextlib import AbstractContextManager
from threading import Event
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from histoaudit.core.settings import Settings

DRAIN_S = 20

Served = Literal[
    "all", "gateway", "worker", "tiling", "training", "inference", "attribution", "segmentation", "statistics"
]


def serve(
    service: Annotated[Served, typer.Argument()],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Or unix:PATH. Any but loopback needs HISTOAUDIT_TLS_DIR.")
    ] = "127.0.0.1:50051",
) -> None:
    """Run one gRPC service until it is stopped. 'all' runs the gateway with everything that it needs."""
    from histoaudit.core.addresses import is_socket
    from histoaudit.core.logs import log_as_json
    from histoaudit.core.scratch import remove_abandoned_folders
    from histoaudit.core.server import stop_signal
    from histoaudit.core.settings import load_settings

    settings, stop = load_settings().with_lasting_store(), stop_signal()
    log_as_json()
    remove_abandoned_folders()  # a container keeps its /tmp over a restart, and no gc comes there
    with _started(service, listen, settings, stop) as address:
        print(f"Serving {service} on {address} with the store {settings.store}", flush=True)
        if service in ("all", "gateway") and not (settings.tls_dir or is_socket(listen)):
            print("It answers only health and reflection. Set HISTOAUDIT_TLS_DIR, or --listen unix:PATH.", flush=True)
        stop.wait()


def _started(service: Served, listen: str, settings: Settings, stop: Event) -> AbstractContextManager[str]:
    from histoaudit.api import services

    if service == "all":
        from histoaudit.worker.one_machine import serve_all

        return serve_all(listen, settings, DRAIN_S, stop)
    if service == "worker":
        from histoaudit.worker.process import serve_worker

        return serve_worker(listen, settings, DRAIN_S)
    if service == "gateway":
        return services.serve_gateway(listen, settings, DRAIN_S)
    return services.serve([service], listen, settings, DRAIN_S)
