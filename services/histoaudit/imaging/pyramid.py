"""A slide at every power of two, whichever levels its file has. Only the tissue's own levels are ever read."""

import functools
import itertools
import math

from PIL import Image

from histoaudit.imaging.resolution import level_for
from histoaudit.imaging.slides import Slide

PIECE_PX = 512
MAX_READ_PX = 4 * PIECE_PX + 64
JOINED_PIECES_KEPT = 64


class Pyramid:
    """After n halvings, a pixel stands for 2**n pixels of level 0."""

    def __init__(self, slide: Slide) -> None:
        self._slide = slide
        self._joined = functools.lru_cache(JOINED_PIECES_KEPT)(self._join)

    def size_px(self, halvings: int) -> tuple[int, int]:
        return math.ceil(self._slide.width_px / 2**halvings), math.ceil(self._slide.height_px / 2**halvings)

    def pieces(self, halvings: int) -> tuple[range, range]:
        """The columns and the rows."""
        width, height = self.size_px(halvings)
        return range(math.ceil(width / PIECE_PX)), range(math.ceil(height / PIECE_PX))

    def piece(self, halvings: int, column: int, row: int) -> Image.Image:
        """PIECE_PX square, or less at the right and bottom edges."""
        slide, span = self._slide, PIECE_PX << halvings
        level = level_for(slide, 2**halvings)
        x, y, downsample = column * span, row * span, slide.downsamples[level]
        extent = min(span, slide.width_px - x), min(span, slide.height_px - y)
        read_width, read_height = (max(1, round(side / downsample)) for side in extent)
        if max(read_width, read_height) > MAX_READ_PX:  # no level is near, and one read could be the whole slide
            return self._joined(halvings, column, row)
        size = math.ceil(extent[0] / 2**halvings), math.ceil(extent[1] / 2**halvings)
        image = Image.fromarray(slide.read(x, y, level, read_width, read_height))
        return image.resize(size, Image.Resampling.LANCZOS, reducing_gap=1.0)

    def overview(self, max_side_px: int) -> tuple[Image.Image, int]:
        """The whole slide, and how many pixels of level 0 one of its pixels stands for."""
        halvings = next(count for count in itertools.count() if max(self.size_px(count)) <= max_side_px)
        return self._pasted(halvings, *self.pieces(halvings)), 2**halvings

    def _join(self, halvings: int, column: int, row: int) -> Image.Image:
        columns, rows = self.pieces(halvings - 1)
        return self._pasted(halvings - 1, columns[2 * column : 2 * column + 2], rows[2 * row : 2 * row + 2]).reduce(2)

    def _pasted(self, halvings: int, columns: range, rows: range) -> Image.Image:
        width, height = (
            min(side, run.stop * PIECE_PX) - run.start * PIECE_PX
            for side, run in zip(self.size_px(halvings), (columns, rows), strict=True)
        )
        image = Image.new("RGB", (width, height))
        for row, column in itertools.product(rows, columns):
            corner = (column - columns.start) * PIECE_PX, (row - rows.start) * PIECE_PX
            image.paste(self.piece(halvings, column, row), corner)
        return image
