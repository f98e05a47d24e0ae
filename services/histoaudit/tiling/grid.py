"""Where the tiles lie on a slide, and which level to read them from."""

from dataclasses import dataclass

from histoaudit.core.errors import SlideError
from histoaudit.imaging.resolution import HOW_TO_GIVE_MPP, MPP_TOLERANCE, level_for
from histoaudit.imaging.slides import SlideHeader

MAX_ENLARGEMENT = 1.5
MAX_TILE_READ_PX = 16_384
MAX_GRID_POSITIONS = 10_000_000


@dataclass(frozen=True)
class Grid:
    """Whole tiles only, from level 0's (0, 0)."""

    slide_mpp: float
    side_level0_px: int
    columns: int
    rows: int
    level: int
    downsample: float

    @property
    def side_level_px(self) -> int:
        return round(self.side_level0_px / self.downsample)


def plan_grid(slide: SlideHeader, slide_mpp: float, size_px: int, mpp: float) -> Grid:
    scale = mpp / slide_mpp
    if scale < 1 / MAX_ENLARGEMENT:
        raise SlideError(
            f"has {slide_mpp:g} um pixels, too coarse for tiles at {mpp:g} um. Ask for tiles at "
            f"{slide_mpp:g} um or more. If that pixel size is wrong: {HOW_TO_GIVE_MPP}",
            "too_coarse",
        )
    if abs(round(scale) / scale - 1) <= MPP_TOLERANCE + 1e-9:
        scale = round(scale)
    side_px = round(size_px * scale)
    if slide.tile_files:
        side_px = _within_files(side_px, slide.tile_file_px, slide_mpp)
    columns, rows = slide.width_px // side_px, slide.height_px // side_px
    if columns * rows == 0:
        raise SlideError(
            f"is {slide.width_px} x {slide.height_px} px, smaller than one tile ({side_px} px on this slide). "
            "Ask for smaller tiles.",
            "no_tiles",
        )
    level = level_for(slide, scale)
    grid = Grid(slide_mpp, side_px, columns, rows, level, slide.downsamples[level])
    if grid.side_level_px > MAX_TILE_READ_PX or columns * rows > MAX_GRID_POSITIONS:
        raise SlideError(
            f"would give {columns * rows:,} tiles, each read as {grid.side_level_px:,} px; the limits are "
            f"{MAX_GRID_POSITIONS:,} and {MAX_TILE_READ_PX:,}. Change the tile size or resolution.",
            "too_large",
        )
    return grid


def runs(count: int, step: int) -> list[range]:
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def _within_files(side_px: int, file_px: int, slide_mpp: float) -> int:
    """A ready-made tile is used whole, or cut into equal tiles. None is cropped, and no two are joined."""
    across = max(1, round(file_px / side_px))
    if file_px % across or abs(file_px / across / side_px - 1) > MPP_TOLERANCE:
        raise SlideError(
            f"has tiles of {file_px} px, which do not divide into tiles of the size asked for ({side_px} of their "
            f"pixels). Ask for {file_px} px at {slide_mpp:g} um.",
            "uneven_tiles",
        )
    return file_px // across
