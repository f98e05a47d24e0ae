"""Chooses squares of tumour for a lab to cut out and sequence."""

import functools
import itertools
import zlib
from dataclasses import dataclass

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histoaudit.core.errors import SlideError
from histoaudit.imaging import filters
from histoaudit.imaging.slides import Slide
from histoaudit.study.outlines import tile_boxes
from histoaudit.tiling.grid import Grid

MIN_TISSUE_SHARE = 0.5  # of a region's tiles


@dataclass(frozen=True)
class Region:
    x_level0: int
    y_level0: int
    side_level0_px: int
    tissue_tiles: int


def choose_regions(
    slide: Slide, grid: Grid, tumour: BaseGeometry, side_um: float, count: int, seed: int
) -> list[Region]:
    """Up to `count`, at random, wholly inside the tumour and apart. A larger count adds to the same regions.

    Each is centred on a block of the tile grid, so that it holds as many whole tiles as its size allows.
    """
    side, tile_side = round(side_um / grid.slide_mpp), grid.side_level0_px
    across, margin = side // tile_side, side % tile_side // 2
    if not across:
        raise SlideError("has tiles larger than the regions, which could then not be scored.", "no_tiles")

    @functools.cache
    def is_tissue(column: int, row: int) -> bool:
        pixels = slide.read_unblended(
            column * tile_side, row * tile_side, grid.level, grid.side_level_px, grid.side_level_px
        )
        return filters.rejection(pixels) is None

    inside = shapely.intersection(tumour, shapely.box(0, 0, slide.width_px, slide.height_px))
    shapely.prepare(inside)
    rows, columns = np.indices((grid.rows, grid.columns)).reshape(2, -1)
    fits = shapely.covers(inside, tile_boxes(columns * tile_side - margin, rows * tile_side - margin, side))
    # Seeded by the slide's own candidates too, so that slides differ and the other slides decide nothing.
    rng = np.random.default_rng([seed, zlib.crc32(np.packbits(fits).tobytes())])
    reach = (side - 1) // tile_side  # regions whose corners are this many tiles apart still overlap
    free, regions = np.ones((grid.rows, grid.columns), bool), list[Region]()
    for column, row in rng.permutation(np.c_[columns, rows][fits]).tolist():
        if len(regions) == count:
            break
        if not free[row, column]:
            continue
        block = itertools.product(range(column, column + across), range(row, row + across))
        if (tiles := sum(itertools.starmap(is_tissue, block))) >= MIN_TISSUE_SHARE * across**2:
            regions.append(Region(column * tile_side - margin, row * tile_side - margin, side, tiles))
            free[max(0, row - reach) : row + reach + 1, max(0, column - reach) : column + reach + 1] = False
    return regions
