"""Cuts a slide into filtered, normalised and encoded tiles."""

import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from histoaudit.core.errors import SlideError
from histoaudit.core.heap import reuse_large_buffers
from histoaudit.core.parallel import map_ahead
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.results import KEPT
from histoaudit.imaging import codec, filters, macenko
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.header import not_brightfield
from histoaudit.imaging.ink import ink_mask
from histoaudit.imaging.marks import MARKS
from histoaudit.imaging.reference import to_stains
from histoaudit.imaging.resizing import resized
from histoaudit.imaging.slides import Slide
from histoaudit.tiling.glass import Glass, find_glass
from histoaudit.tiling.grid import Grid
from histoaudit.tiling.shares import Run, shares
from histoaudit.tiling.survey import TileSurvey, survey_glass, survey_tile

SHARES_AHEAD = 2  # for each thread
THUMBNAIL_SIDE_PX = 1024
THUMBNAIL_SAMPLES = 4  # per thumbnail pixel and axis
DARK_FIELD_GREY = 32
BRIGHT_GREY = 160
MIN_BRIGHT_SHARE = 0.01
SLIDE_FIT_TILES = 64
SLIDE_FIT_PIXELS = 64 * 128**2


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
        self._glass: Glass | None = None
        self._slide_stains: macenko.Stains | None = None
        self._cell_px = int(np.clip(THUMBNAIL_SIDE_PX // max(grid.columns, grid.rows), 1, recipe.size_px))
        self.thumbnail = np.empty((grid.rows * self._cell_px, grid.columns * self._cell_px, 3), np.uint8)

    def tiles(self, pool: Executor, threads: int) -> Iterator[Tile]:
        reuse_large_buffers()
        if not self._mark:  # which could turn glass into a kept tile
            self._glass = find_glass(self.slide, self.grid, pool, threads)
        if self.recipe.stain == "macenko_per_slide":
            self._slide_stains = self._fit_slide(pool, threads)
        work = shares(self.grid, self._glass.certain if self._glass else None)
        for tiles in map_ahead(pool, self._cut_share, work, SHARES_AHEAD * threads):
            yield from tiles
        self._require_bright_field()

    def _fit_slide(self, pool: Executor, ahead: int) -> macenko.Stains:
        """On the pooled pixels of a seeded sample of the kept tiles, but for inked ones."""
        grid = self.grid
        places = np.argwhere(~self._glass.certain if self._glass else np.ones((grid.rows, grid.columns), bool))
        stride = max(1, int(self.recipe.size_px * (SLIDE_FIT_TILES / SLIDE_FIT_PIXELS) ** 0.5))

        def sample(place: list[int]) -> RGB | None:
            y, x = (number * grid.side_level0_px for number in place)
            raw = self._raw(self.slide.read_unblended(x, y, grid.level, grid.side_level_px, grid.side_level_px))
            if filters.rejection(raw) or ink_mask(raw, self.recipe.mpp) is not None:
                return None
            return raw[::stride, ::stride].copy()

        with closing(map_ahead(pool, sample, np.random.default_rng(0).permutation(places).tolist(), ahead)) as samples:
            tissue = list(itertools.islice((each for each in samples if each is not None), SLIDE_FIT_TILES))
        try:
            return macenko.fit(np.array(tissue, np.uint8))
        except macenko.StainFitError:
            raise SlideError("does not show two stains. Check that it shows H&E tissue.", "no_tiles") from None

    def _cut_share(self, share: list[Run]) -> list[Tile]:
        tiles = []
        for run in share:
            tiles += (self._skip_run if run.is_glass else self._cut_run)(run.row, run.columns)
        return tiles

    def _cut_run(self, row: int, columns: list[int]) -> list[Tile]:
        grid, y = self.grid, row * self.grid.side_level0_px
        lefts, side = [column * grid.side_level0_px for column in columns], grid.side_level_px
        if side * grid.downsample == grid.side_level0_px:
            pixels = self.slide.read_unblended(lefts[0], y, grid.level, len(lefts) * side, side)
        else:  # the tiles start between the level's pixels, each at another fraction
            pixels = np.hstack([self.slide.read_unblended(x, y, grid.level, side, side) for x in lefts])
        self._draw_thumbnail(pixels, row, columns)
        return [
            self._finish(x, y, pixels[:, i * side : (i + 1) * side])
            for i, x in enumerate(lefts)
            if not self.slide.tile_files or self.slide.tile_file_at(x, y) is not None
        ]

    def _skip_run(self, row: int, columns: list[int]) -> list[Tile]:
        assert self._glass
        colours, side = self._glass.colours, self.grid.side_level0_px
        self._thumbnail_of(row, columns)[:] = colours[row, columns].repeat(self._cell_px, 0)
        return [
            Tile(column * side, row * side, "background", None, b"", self._glass_survey(colours[row, column]))
            for column in columns
        ]

    def _glass_survey(self, colour: RGB) -> TileSurvey | None:
        return survey_glass(colour, self.recipe.size_px, self.grid) if self._for_audit else None

    def _raw(self, pixels: RGB) -> RGB:
        raw = resized(pixels, self.recipe.size_px)
        return MARKS[self._mark](raw, _seeded_by(raw)) if self._mark else raw

    def _finish(self, x: int, y: int, pixels: RGB) -> Tile:
        raw = self._raw(pixels)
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
        if self.recipe.stain == "none":
            return codec.encode(raw, self.recipe.encoding), b""
        if own := self._slide_stains:
            pixels = macenko.restained(raw, own, self._target)
        else:
            own, pixels = macenko.fit_and_normalise(raw, self._target)
        return codec.encode(pixels, self.recipe.encoding), own.packed()

    def _ink_edits(self, raw: RGB, ink: Mask) -> tuple[bytes, ...]:
        """Made here, since normalisation turns ink into a stain's colour and lets it shift the whole tile."""
        try:
            edits = masked_and_controls(raw, ink, self.recipe.mpp, 1, _seeded_by(raw))
            return tuple(self._prepared(edit)[0] for edit in edits)
        except macenko.StainFitError:  # nothing but ink
            return ()

    def _require_bright_field(self) -> None:
        """H&E on a black fill still shows some glass."""
        grey = filters.grey_levels(self.thumbnail)
        if np.median(grey) < DARK_FIELD_GREY and np.mean(grey >= BRIGHT_GREY) < MIN_BRIGHT_SHARE:
            raise not_brightfield("is dark all over, as a fluorescence image is")

    def _draw_thumbnail(self, pixels: RGB, row: int, columns: list[int]) -> None:
        cell = self._cell_px
        stride = max(1, self.grid.side_level_px // (cell * THUMBNAIL_SAMPLES))
        sparse = Image.fromarray(pixels[::stride, ::stride])
        small = sparse.resize((len(columns) * cell, cell), Image.Resampling.BOX)
        self._thumbnail_of(row, columns)[:] = np.asarray(small)

    def _thumbnail_of(self, row: int, columns: list[int]) -> RGB:
        cell = self._cell_px
        return self.thumbnail[row * cell : (row + 1) * cell, columns[0] * cell : (columns[-1] + 1) * cell]


def _seeded_by(tile: RGB) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(tile.tobytes()))
