"""Proposes regions for microdissection, with no server and no store."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import Field

from histoaudit.api.batches import PathLike
from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.files import make_output_folder, write_atomically
from histoaudit.core.places import is_remote
from histoaudit.core.progress import Monitor
from histoaudit.core.recipes import TileShape
from histoaudit.core.results import MAX_SEED
from histoaudit.core.schema import validate
from histoaudit.study.cohort import SLIDE_COLUMNS, slides_from, stated_mpp
from histoaudit.study.file_names import distinct_names
from histoaudit.study.spreadsheets import to_csv
from histoaudit.study.tables import read_table
from histoaudit.study.text import listed

if TYPE_CHECKING:
    from histoaudit.study.outlines import Outlines

STEP = "Choosing regions"
TABLE_FILE = "regions.csv"
MAX_REASONS_SHOWN = 5


class _Options(TileShape):
    count: int = Field(ge=1, le=1000)
    side_um: float = Field(ge=10, le=10_000)
    seed: int = Field(ge=0, le=MAX_SEED)


@dataclass(frozen=True)
class ProposedRegions:
    file: Path
    table: pd.DataFrame
    shortfalls: dict[str, str]  # why a slide has fewer regions than were asked for


def propose_regions(
    slides: PathLike,
    out: PathLike,
    *,
    within: str | None = None,
    count: int = 15,
    side_um: float = 1000,
    size_px: int = 512,
    mpp: float = 0.5,
    seed: int = 0,
    monitor: Monitor | None = None,
) -> ProposedRegions:
    """For each slide of a slide table, choose squares inside the outlines of class `within`.

    Writes `out/regions.csv`, and a GeoJSON file and a picture for each slide. `size_px` and `mpp` are the study's.
    """
    from histoaudit.study.study_outlines import outlines_of_slide

    fields = {"count": count, "side_um": side_um, "size_px": size_px, "mpp": mpp, "seed": seed}
    options, folder, monitor = validate(_Options, fields, "The options"), Path(out), monitor or Monitor()
    if (folder / TABLE_FILE).exists():  # it may hold a lab's results, and the pictures may have been cut by
        raise InputError(f"{folder / TABLE_FILE}: exists already. Choose another folder, or remove it.", "bad_output")
    table = slides_from(read_table(Path(slides).absolute(), (*SLIDE_COLUMNS, "annotation")))
    outlines = {
        path: outlines_of_slide(path, slide) for slide, path in table[["path", "annotation"]].to_numpy() if path
    }
    within = _outline_class(within, list(outlines.values()), slides)
    make_output_folder(folder)
    monitor.begin(STEP, len(table))
    rows, shortfalls = [], {}
    for row, name in zip(table.to_dict("records"), distinct_names(Path(p).stem for p in table["path"]), strict=True):
        try:
            found = _propose(row, outlines.get(row["annotation"]), within, options, folder, name)
            if len(found) < count:
                shortfalls[row["slide"]] = (
                    f"has {len(found)} of {count} regions; no further one fits inside '{within}'."
                )
            rows += found
        except SlideError as error:
            shortfalls[row["slide"]] = str(error)
        monitor.advance(STEP, 1)
    if not rows:
        reasons = "".join(f"\n  {slide}: {why}" for slide, why in list(shortfalls.items())[:MAX_REASONS_SHOWN])
        raise InputError(f"{slides}: no region of {side_um:g} um fits on any slide.{reasons}", "no_regions")
    write_atomically(folder / TABLE_FILE, to_csv(regions := pd.DataFrame(rows)))
    return ProposedRegions(folder / TABLE_FILE, regions, shortfalls)


def _outline_class(within: str | None, outlines: list[Outlines], table: object) -> str:
    found = sorted({name for each in outlines for name in each.areas})
    if within is None and len(found) == 1:
        return found[0]
    if within is None or not any(each.find(within) for each in outlines):
        raise InputError(
            f"{table}: its annotations have outlines of {listed(found)}. Name the tumour's with --within.",
            "unknown_class",
        )
    return within


def _as_seen_from(folder: Path, address: str) -> str:
    if is_remote(address):
        return address
    path = Path(os.path.relpath(address, folder.resolve())).as_posix()
    return path if path.startswith("../") else f"./{path}"  # so that no name starts like a formula


def _propose(
    row: dict[Any, Any], outlines: Outlines | None, within: str, options: _Options, folder: Path, name: str
) -> list[dict[str, Any]]:
    """Writes the slide's own files, and returns its rows of the table."""
    from histoaudit.imaging.pyramid import Pyramid
    from histoaudit.imaging.resolution import pixel_size
    from histoaudit.imaging.slides import open_slide
    from histoaudit.report.cutting_map import MAP_SIDE_PX, REGION_RGB, cutting_map
    from histoaudit.study.outlines import tile_boxes
    from histoaudit.study.qupath import Feature, write_geojson
    from histoaudit.tiling.dissection import choose_regions
    from histoaudit.tiling.grid import plan_grid

    if outlines is None or (drawn := outlines.find(within)) is None:
        raise SlideError(f"has no outline of '{within}'.", "no_outline")
    tumour = outlines.areas[drawn]
    with open_slide(row["path"]) as slide:
        slide_mpp = pixel_size(slide, stated_mpp(row))
        grid = plan_grid(slide, slide_mpp, options.size_px, options.mpp)
        if not (regions := choose_regions(slide, grid, tumour, options.side_um, options.count, options.seed)):
            return []
        overview = Pyramid(slide).overview(MAP_SIDE_PX)
    side = regions[0].side_level0_px
    boxes = list(tile_boxes([each.x_level0 for each in regions], [each.y_level0 for each in regions], side))
    features = [Feature(box, "Region", REGION_RGB, name=str(number)) for number, box in enumerate(boxes, start=1)]
    write_geojson(geojson := io.BytesIO(), features, "annotation", slide.origin_px)
    write_atomically(folder / f"{name}.geojson", geojson.getvalue())
    write_atomically(folder / f"{name}.jpg", cutting_map(name, *overview, slide_mpp, tumour, boxes))
    return [
        {
            "slide": _as_seen_from(folder, row["path"]),
            "region": number,
            "x": region.x_level0,
            "y": region.y_level0,
            "width": side,
            "height": side,
            "tissue_tiles": region.tissue_tiles,
            "picture": f"{name}.jpg",
            "truth": "",
        }
        for number, region in enumerate(regions, start=1)
    ]
