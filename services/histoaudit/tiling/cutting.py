"""Cuts a slide into filtered, normalised and encoded tiles, a block at a time."""

import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from PIL import Image

from histoaudit.core.parallel import map_ahead
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import KEPT
from histoaudit.imaging import codec, filters, macenko
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.ink import ink_mask
from histoaudit.imaging.marks import MARKS
from histoaudit.imaging.reference import to_stains
from histoaudit.imaging.slides import Slide
from histoaudit.tiling.grid import Grid
from histoaudit.tiling.survey import TileSurvey, survey_tile

BLOCK_SIDE_PX = 3072  # stored tiles on a block's edge are decoded twice, so blocks are large
THUMBNAIL_SIDE_PX = 1024
THUMBNAIL_SAMPLES = 4  # per thumbnail pixel and axis


@dataclass(frozen=True)
class Tile:
    x_level0: int
    y_level0: int
    status: str
    image: bytes | None
    stains: bytes = b""  # its own, packed, if it was normalised
    survey: TileSurvey | None = None
    ink_edits: tuple[bytes, ...] = ()  # for an inked tile: with the ink painted out, and the sham of that


class Cutter:
    """Iterate over `tiles()`; `thumbnail` is complete afterwards and covers exactly the grid."""

    def __init__(self, slide: Slide, grid: Grid, recipe: TileRecipe, mark: str = "", for_audit: bool = False) -> None:
        self.slide, self.grid, self.recipe, self._mark, self._for_audit = slide, grid, recipe, mark, for_audit
        self._target = to_stains(recipe.reference)
        self._cell_px = int(np.clip(THUMBNAIL_SIDE_PX // max(grid.columns, grid.rows), 1, recipe.size_px))
        self.thumbnail = np.empty((grid.rows * self._cell_px, grid.columns * self._cell_px, 3), np.uint8)

    def tiles(self, pool: Executor, ahead: int) -> Iterator[Tile]:
        step = max(1, BLOCK_SIDE_PX // self.grid.side_level_px)
        blocks = itertools.product(_runs(self.grid.rows, step), _runs(self.grid.columns, step))
        for block in map_ahead(pool, self._cut_block, blocks, ahead):
            yield from block

    def _cut_block(self, block: tuple[range, range]) -> list[Tile]:
        rows, columns = block
        side_level0, side = self.grid.side_level0_px, self.grid.side_level_px
        tops, lefts = ([round(i * side_level0 / self.grid.downsample) for i in range(len(run))] for run in block)
        x_level0, y_level0 = columns.start * side_level0, rows.start * side_level0
        pixels = self.slide.read(x_level0, y_level0, self.grid.level, lefts[-1] + side, tops[-1] + side)
        self._draw_thumbnail(pixels, rows, columns)
        return [
            self._finish(column * side_level0, row * side_level0, pixels[top : top + side, left : left + side])
            for row, top in zip(rows, tops, strict=True)
            for column, left in zip(columns, lefts, strict=True)
        ]

    def _finish(self, x: int, y: int, pixels: RGB) -> Tile:
        raw = _resized(pixels, self.recipe.size_px)
        if self._mark:
            raw = MARKS[self._mark](raw, _seeded_by(raw))
        status, image, stains = filters.rejection(raw) or KEPT, None, b""
        if status == KEPT:
            try:
                image, stains = self._prepared(raw)
            except macenko.StainFitError as error:
                status = str(error)
        if not self._for_audit:
            return Tile(x, y, status, image)
        ink = ink_mask(raw, self.recipe.mpp)
        survey = survey_tile(raw, ink, status == KEPT, self.grid)
        return Tile(
            x, y, status, image, stains, survey, () if ink is None or image is None else self._ink_edits(raw, ink)
        )

    def _prepared(self, raw: RGB) -> tuple[bytes, bytes]:
        """The stored image, and the stains that normalisation took from it."""
        if self.recipe.stain != "macenko":
            return codec.encode(raw, self.recipe.encoding), b""
        own = macenko.fit(raw)
        return codec.encode(macenko.restained(raw, own, self._target), self.recipe.encoding), own.packed()

    def _ink_edits(self, raw: RGB, ink: Mask) -> tuple[bytes, ...]:
        """Made here, since normalisation turns ink into a stain's colour and lets it shift the whole tile."""
        try:
            edits = masked_and_controls(raw, ink, self.recipe.mpp, 1, _seeded_by(raw))
            return tuple(self._prepared(edit)[0] for edit in edits)
        except macenko.StainFitError:  # nothing but ink
            return ()

    def _draw_thumbnail(self, pixels: RGB, rows: range, columns: range) -> None:
        cell = self._cell_px
        stride = max(1, self.grid.side_level_px // (cell * THUMBNAIL_SAMPLES))
        sparse = Image.fromarray(pixels[::stride, ::stride])
        small = np.asarray(sparse.resize((len(columns) * cell, len(rows) * cell), Image.Resampling.BOX))
        self.thumbnail[rows.start * cell : rows.stop * cell, columns.start * cell : columns.stop * cell] = small


def _runs(count: int, step: int) -> list[range]:
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _resized(pixels: RGB, size_px: int) -> RGB:
    if len(pixels) == size_px:
        return np.ascontiguousarray(pixels)
    image = Image.fromarray(pixels)
    factor, remainder = divmod(len(pixels), size_px)
    # A whole factor is averaged by area, as scanners build their own pyramids.
    return np.array(image.resize((size_px, size_px), Image.Resampling.LANCZOS) if remainder else image.reduce(factor))


def _seeded_by(tile: RGB) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(tile.tobytes()))
