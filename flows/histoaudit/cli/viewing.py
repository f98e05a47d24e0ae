"""The view and export commands."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from histoaudit.cli.options import Out

RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a finished run.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the factories, exports and TorchScript that the run audited.")
]


def view(
    folder: RunFolder,
    port: Annotated[int, typer.Option(min=0, max=65535, help="A port on 127.0.0.1; by default any free one.")] = 0,
    trust_code: TrustCode = False,
) -> None:
    """Show a run's slides with their heatmaps, nuclei and saliency in a browser, until it is stopped."""
    from histoaudit.api import view_run

    stop = threading.Event()
    with view_run(folder, port=port, trust_code=trust_code) as address:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        print(f"Open {address}\nThe address is a secret: it shows the slides. Stop with Ctrl+C.", flush=True)
        stop.wait()


def export(
    folder: RunFolder,
    out: Out,
    slide: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this slide, not all. Repeatable.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    nuclei: Annotated[bool, typer.Option("--nuclei", help="Export the nuclei too.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a run's heatmaps and nuclei as QuPath GeoJSON."""
    from histoaudit.api import export_geojson
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        files = export_geojson(
            folder, out, slides=slide or (), task=task, model=model, nuclei=nuclei, trust_code=trust_code, monitor=bars
        )
    print(f"{out}: {len(files)} GeoJSON files.")
