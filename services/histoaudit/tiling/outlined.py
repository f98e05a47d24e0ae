"""Lays a slide's outlines over its grid of tiles."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from histoaudit.core.errors import InputError
from histoaudit.core.study_result import Predictor
from histoaudit.imaging.slides import SlideHeader
from histoaudit.study.annotations import Origin, read_outlines
from histoaudit.study.cohort import NO_PLACES
from histoaudit.study.outlines import Boxes, Outlines, tile_boxes
from histoaudit.study.scope import outlines_for
from histoaudit.tiling.grid import Grid


def outline_labels(slide: SlideHeader, grid: Grid, annotation: Path) -> np.ndarray:
    """One label for each row and column of the grid."""
    return _outlines(slide, annotation).classes(_boxes(grid)).reshape(grid.rows, grid.columns)


def inside_outlines(slide: SlideHeader, grid: Grid, annotation: Path, predictor: Predictor) -> np.ndarray:
    """For each row and column of the grid, whether the outlines that the model was audited in hold the whole tile."""
    outlines = _outlines(slide, annotation, partial(outlines_for, predictor))
    return outlines.holds(str(predictor.within), _boxes(grid)).reshape(grid.rows, grid.columns)


def _outlines(
    slide: SlideHeader, annotation: Path, read: Callable[[Path, Origin], Outlines] = read_outlines
) -> Outlines:
    if slide.tile_files:
        raise InputError(f"{annotation}: {NO_PLACES}", "tiles_have_no_places")
    outlines = read(annotation, lambda: slide.origin_px)
    if outlines.miss(slide.width_px, slide.height_px):
        raise InputError(
            f"{annotation}: no outline lies on the slide. Check that they belong together.",
            "outlines_miss_slide",
        )
    return outlines


def _boxes(grid: Grid) -> Boxes:
    y, x = np.indices((grid.rows, grid.columns)).reshape(2, -1) * grid.side_level0_px
    return tile_boxes(x, y, grid.side_level0_px)
