"""Finds plain glass on a coarse level of a large slide, so that it need not be read in full."""

import itertools
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.core.parallel import map_ahead
from histoaudit.core.recipes import BACKGROUND_GREY
from histoaudit.imaging import filters
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.ink import ink_coloured
from histoaudit.imaging.resolution import level_for
from histoaudit.imaging.slides import Slide
from histoaudit.tiling.grid import Grid, runs

MIN_SLIDE_PIXELS = 100_000_000  # at the tiles' level; less is read whole in a second or two
MIN_COARSE_TILE_PX = 8
MIN_REDUCTION = 3.9
PIECE_PX = 2048
MARGIN_LEVELS = 3  # for the coarse level's own compression and rounding
MAX_INK_LEVEL = 1  # of 255: half of what counts as ink on a tile
PROBES = 16


@dataclass(frozen=True)
class Glass:
    """By row and column of the grid."""

    colours: RGB
    certain: Mask


def find_glass(slide: Slide, grid: Grid, pool: Executor, ahead: int) -> Glass | None:
    """None if the slide is small, has no coarse level, or has one that its tiles contradict."""
    level = level_for(slide, grid.side_level0_px / MIN_COARSE_TILE_PX)
    small = grid.columns * grid.rows * grid.side_level_px**2 < MIN_SLIDE_PIXELS
    if small or slide.downsamples[level] < MIN_REDUCTION * grid.downsample:
        return None
    means = _tile_means(slide, grid, level, pool, ahead)
    colours, grey = means[..., :3], filters.grey_levels(means[..., :3])
    # A kept tile is at least half below the filter's level, and the rest is no brighter than the brightest glass.
    # Pure white is what scanners fill in.
    white = int(grey[grey < 255].max(initial=BACKGROUND_GREY))
    floor = (BACKGROUND_GREY + max(white, BACKGROUND_GREY)) / 2 + MARGIN_LEVELS
    certain = (grey >= floor) & (means[..., 3] <= MAX_INK_LEVEL)
    if certain.all():  # an empty level
        return None
    probes = _least_likely(slide, grid, grey, certain)
    agreed = map_ahead(pool, lambda place: _is_background(slide, grid, *place), probes, ahead)
    return Glass(colours, certain) if all(list(agreed)) else None


def _tile_means(slide: Slide, grid: Grid, level: int, pool: Executor, ahead: int) -> NDArray[np.uint8]:
    """Red, green, blue and the share of ink."""
    side = grid.side_level0_px / slide.downsamples[level]
    step = max(1, int(PIECE_PX / side))
    means = np.empty((grid.rows, grid.columns, 4), np.uint8)

    def measure(piece: tuple[range, range]) -> None:
        rows, columns = piece
        x, y = columns.start * grid.side_level0_px, rows.start * grid.side_level0_px
        pixels = slide.read_unblended(x, y, level, round(len(columns) * side), round(len(rows) * side))
        layers = pixels, ink_coloured(pixels) * np.uint8(255)
        reduced = [Image.fromarray(each).resize((len(columns), len(rows)), Image.Resampling.BOX) for each in layers]
        means[rows.start : rows.stop, columns.start : columns.stop] = np.dstack([np.asarray(each) for each in reduced])

    list(map_ahead(pool, measure, itertools.product(runs(grid.rows, step), runs(grid.columns, step)), ahead))
    return means


def _least_likely(slide: Slide, grid: Grid, grey: NDArray[np.uint8], certain: Mask) -> list[tuple[int, int]]:
    """Rows and columns of supposed glass: the darkest, the least compressible, and some from all over."""
    candidates = np.flatnonzero(certain)
    x, y, size_bytes = slide.stored_tiles(grid.level).T
    rows, columns = y // grid.side_level0_px, x // grid.side_level0_px
    on_grid = (rows < grid.rows) & (columns < grid.columns)
    stored_bytes = np.bincount((rows * grid.columns + columns)[on_grid], size_bytes[on_grid], certain.size)
    orders = grey.ravel()[candidates], -stored_bytes[candidates], np.random.default_rng(0).random(len(candidates))
    chosen = np.unique([candidates[np.argsort(order, kind="stable")[:PROBES]] for order in orders])
    return [divmod(number, grid.columns) for number in chosen.tolist()]


def _is_background(slide: Slide, grid: Grid, row: int, column: int) -> bool:
    x, y, side = column * grid.side_level0_px, row * grid.side_level0_px, grid.side_level_px
    return filters.rejection(slide.read_unblended(x, y, grid.level, side, side)) == "background"
