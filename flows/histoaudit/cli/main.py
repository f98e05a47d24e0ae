"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from histoaudit.cli import certificates, housekeeping, models, nuclei, operations
from histoaudit.cli.checking import check
from histoaudit.cli.health import health
from histoaudit.cli.labels import labels
from histoaudit.cli.options import EXIT_BAD_INPUT, EXIT_FAILED, Out, Require, Share, enforce
from histoaudit.cli.regions import regions
from histoaudit.cli.scores import scores
from histoaudit.cli.server_option import choose_server, has_server, require_no_server
from histoaudit.cli.serving import serve
from histoaudit.cli.viewing import export, view
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.files import NO_ROOM, write_failed

# These leave little garbage, and searching for it is a fifth of their start-up.
SELDOM_COLLECTING, OBJECTS_BETWEEN_COLLECTIONS = ("tile", "predict"), 200_000

app = typer.Typer(
    help="Tells whether a pathology model uses real biology or a shortcut.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"histoaudit {version('histoaudit')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    server: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Have the gateway at HOST:PORT or unix:PATH do the work.")
    ] = None,
    tls_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your certificate for it; by default HISTOAUDIT_TLS_DIR.")
    ] = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    choose_server(server, tls_dir, context.invoked_subcommand)
    if context.invoked_subcommand in SELDOM_COLLECTING:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


@app.command()
def run(
    study: Annotated[Path, typer.Argument(help="The study file (YAML).")],
    out: Out,
    require: Require = None,
    share: Share = False,
    plant: Annotated[
        Literal["tint", "blur", "ink", "compression"] | None,
        typer.Option(
            help="Audit a positive control instead: shuffled labels, and this shortcut planted in the slides."
        ),
    ] = None,
) -> None:
    """Train and audit the models of a study, and write its report."""
    from histoaudit.api import run_study
    from histoaudit.cli.display import ProgressBars, print_run, print_study

    if plant:
        require_no_server("--plant")
    if has_server():
        from histoaudit.cli import remote

        with ProgressBars() as bars:
            result = remote.run_study(study, out, monitor=bars)
        print_study(result)
        print(f"\nReport: {out / 'report.html'}")
        enforce(require, [audit.verdict for audit in result.audits])
        return
    with ProgressBars() as bars:
        finished = run_study(study, out, plant=plant, share=share, monitor=bars)
    print_run(finished)
    enforce(require, [audit.verdict for audit in finished.audits])


app.command()(check)
app.command()(scores)
app.add_typer(nuclei.app, name="nuclei")
app.add_typer(models.app, name="models")
app.add_typer(certificates.app, name="certificates")
app.command()(models.predict)
app.add_typer(operations.app, name="operations")
app.command()(operations.delete)
app.command()(labels)
app.command()(regions)
app.command()(view)
app.command()(export)
app.command()(housekeeping.gc)
app.command()(housekeeping.verify)
app.add_typer(housekeeping.runs, name="runs")


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to start the study.")] = Path()) -> None:
    """Write a commented study file, the paper's, and the empty tables that it needs."""
    from histoaudit.api import init_study

    written = init_study(folder)
    print(f"Wrote {', '.join(map(str, written))}.\nFill in the tables, then: histoaudit run {written[0]} --out results")


@app.command()
def demo(
    out: Out = Path("histoaudit-demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Decides the cohort and the training.")] = 0,
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="ResNet-18's ImageNet weights, for use offline.")
    ] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="Run the paper's study, on a cohort built like its own.")
    ] = False,
    one_network: Annotated[bool, typer.Option("--one-network", help="With --paper, train ResNet-18 alone.")] = False,
) -> None:
    """Generate a synthetic cohort whose truth is known, and audit it."""
    from histoaudit.phantom.cohort import write_cohort
    from histoaudit.phantom.lung_cohort import write_lung_cohort

    print(f"Generating a synthetic cohort in {out / 'cohort'}. It holds no real patient.", flush=True)
    folder = out / "cohort"
    run(
        write_lung_cohort(folder, seed, weights, one_network) if paper else write_cohort(folder, seed, weights=weights),
        out,
    )


@app.command()
def tile(
    slides: Annotated[
        list[str], typer.Argument(metavar="SLIDE...", help="Slides, images or folders of tiles; local or s3://.")
    ],
    out: Out,
    size_px: Annotated[int, typer.Option(help="Width and height of a tile.")] = 512,
    mpp: Annotated[float, typer.Option(help="Microns per pixel of the tiles.")] = 0.5,
    slide_mpp: Annotated[
        float | None, typer.Option(help="Microns per pixel of the slides; overrides the files.")
    ] = None,
    stain: Annotated[
        Literal["macenko", "macenko_per_slide", "none"], typer.Option(help="Stain normalisation.")
    ] = "macenko",
    encoding: Annotated[Literal["jpeg", "png"], typer.Option(help="How the tiles are stored.")] = "jpeg",
    annotation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="ImageScope, QuPath or ASAP outlines that label the tiles.")
    ] = None,
    reference: Annotated[str | None, typer.Option(metavar="FILE", help="A tile or slide to normalise to.")] = None,
) -> None:
    """Cut slides into tiles, and write one Parquet file for each."""
    from histoaudit.api import tile_slides
    from histoaudit.cli.display import ProgressBars, print_tiled

    with ProgressBars() as bars:
        tiled = tile_slides(
            slides,
            out,
            size_px=size_px,
            mpp=mpp,
            slide_mpp=slide_mpp,
            stain=stain,
            encoding=encoding,
            annotation=annotation,
            reference=reference,
            monitor=bars,
        )
    print_tiled(tiled)


app.command()(serve)
app.command()(health)


def _skip_last_collection() -> None:
    """The exit would spend 0.3 s searching the libraries for garbage."""
    if "triton" not in sys.modules:  # which comes with torchvision, and would print what is left as leaks
        gc.freeze()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that temporary files are removed
    atexit.register(_skip_last_collection)
    try:
        app()
    except HistoauditError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        print(f"Error: {write_failed(error.filename or 'The output', error)}", file=sys.stderr)
        sys.exit(EXIT_FAILED)
    except ModuleNotFoundError as error:
        print(
            f"Error: this command needs '{error.name}'. Install histoaudit with its 'all' extra.",
            file=sys.stderr,
        )
        sys.exit(EXIT_FAILED)
