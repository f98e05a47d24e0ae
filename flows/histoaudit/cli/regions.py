"""The regions command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from histoaudit.cli.options import Out


def regions(
    slides: Annotated[Path, typer.Argument(help="A slide table with an 'annotation' column.")],
    out: Out,
    within: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The tumour's outlines, if there are several classes.")
    ] = None,
    count: Annotated[int, typer.Option(help="Regions on each slide.")] = 15,
    side_um: Annotated[float, typer.Option(help="Width and height of a region.")] = 1000,
    size_px: Annotated[int, typer.Option(help="Width and height of the study's tiles.")] = 512,
    mpp: Annotated[float, typer.Option(help="Microns per pixel of the study's tiles.")] = 0.5,
    seed: Annotated[int, typer.Option(help="Decides where the regions lie.")] = 0,
) -> None:
    """Propose random regions inside the tumour, for a lab to cut out and sequence."""
    from histoaudit.api import propose_regions
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        proposed = propose_regions(
            slides, out, within=within, count=count, side_um=side_um, size_px=size_px, mpp=mpp, seed=seed, monitor=bars
        )
    for slide, why in proposed.shortfalls.items():
        print(f"{slide}: {why}", file=sys.stderr)
    print(f"{proposed.file}: {len(proposed.table)} regions on {proposed.table['slide'].nunique()} slides.")
