"""What a slide's file says of it, and what every reader offers."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.core.errors import SlideError
from histoaudit.imaging.arrays import RGB

MAX_SLIDE_SIDE_PX = 2_000_000
MAX_PIXELS_AT_ONCE = 80_000_000  # a plain image, or one stored tile


class SlideHeader:
    width_px: int
    height_px: int
    origin_px: tuple[int, int] = 0, 0  # the corner of the scanned area, which QuPath counts from
    downsamples: tuple[float, ...] = (1.0,)
    stated_mpp: tuple[float, float] | None = None  # across and down
    objective_power: float | None = None
    scanner: str
    compression: str
    has_colour_profile: bool = False  # it is never applied
    tile_files: tuple[str, ...] = ()  # a folder of ready-made tiles has these, laid out row by row
    tile_file_px: int = 0

    def tile_file_at(self, x_level0: int, y_level0: int) -> int | None:
        """The file's number; None after the last."""
        side = self.tile_file_px
        number = y_level0 // side * (self.width_px // side) + x_level0 // side
        return number if number < len(self.tile_files) else None


class Slide(SlideHeader, ABC):
    @abstractmethod
    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        """Pixels of one level, with unscanned areas white. Safe to call from several threads."""

    def read_unblended(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        """As `read`, but from a whole pixel of the level where the format allows: sharper, and far quicker."""
        return self.read(x_level0, y_level0, level, width_px, height_px)

    def skip_damage_search(self) -> None:
        """For a glance that decides no label or score. In some formats the search reads the whole file."""

    def stored_tiles(self, level: int) -> NDArray[np.int64]:
        """Rows of each stored tile's centre, as level-0 x and y, and its bytes. Empty if the format does not tell."""
        return np.empty((0, 3), np.int64)


def on_white(image: Image.Image) -> RGB:
    if not image.has_transparency_data:
        return np.array(image.convert("RGB"))
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(with_alpha, mask=with_alpha)
    return np.array(white)


def positive_number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and value > 0 else None


def require_within_limits(width_px: int, height_px: int, stored_tile_pixels: int = 0) -> None:
    if max(width_px, height_px) > MAX_SLIDE_SIDE_PX:
        raise SlideError(f"is over the limit of {MAX_SLIDE_SIDE_PX:,} px a side. Crop it.", "too_large")
    if stored_tile_pixels > MAX_PIXELS_AT_ONCE:
        raise too_large_at_once()


def too_large_at_once() -> SlideError:
    return SlideError(
        f"has over {MAX_PIXELS_AT_ONCE:,} pixels in one piece, the limit. Save it as a TIFF with small tiles.",
        "too_large",
    )


def not_brightfield(what: str, remedy: str = "") -> SlideError:
    return SlideError(f"{what}. Only 8-bit colour brightfield H&E can be audited. {remedy}".strip(), "not_brightfield")
