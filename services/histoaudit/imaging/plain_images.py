"""A plain image as a small slide, and a folder of ready-made tiles as one slide."""

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image, UnidentifiedImageError

from histoaudit.core.errors import SlideError
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.damage import as_slide_error, check_jpeg
from histoaudit.imaging.header import MAX_PIXELS_AT_ONCE, Slide, not_brightfield, on_white, too_large_at_once
from histoaudit.imaging.leftovers import Leftovers
from histoaudit.imaging.tiff_levels import TiffLevel

PLAIN_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
PLAIN_MODES = ("RGB", "RGBA", "P", "PA", "L", "LA", "CMYK", "YCbCr")
MAX_PLAIN_IMAGE_BYTES = 1 << 30


class PlainImage(Slide):
    """A PNG, JPEG or flat TIFF. Its dpi is a print setting, so it never states a pixel size."""

    scanner = "plain image"

    def __init__(self, path: Path) -> None:
        self._path, self._decoding = path, threading.Lock()
        with _opened(path) as image:
            self.width_px, self.height_px = image.size
            steps = getattr(image, "quantization", {}).get(0)
            self.compression = f"JPEG, mean step {np.mean(steps):.0f}" if steps else str(image.format)
            self.has_colour_profile = bool(image.info.get("icc_profile"))

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        with self._decoding:
            return self._pixels[y_level0 : y_level0 + height_px, x_level0 : x_level0 + width_px]

    @functools.cached_property
    def _pixels(self) -> RGB:
        return _decoded(self._path)


class TileFolder(Slide):
    """The tiles lie side by side, row by row, in a square. Their places say nothing of the tissue."""

    scanner = "ready-made tiles"

    def __init__(self, paths: Sequence[Path]) -> None:
        with _said_of(paths[0]):
            first = PlainImage(paths[0])
        self._paths, self._columns = paths, math.ceil(math.sqrt(len(paths)))
        self.tile_files, self.tile_file_px = tuple(path.name for path in paths), first.width_px
        self.width_px = self._columns * self.tile_file_px
        self.height_px = math.ceil(len(paths) / self._columns) * self.tile_file_px
        self.compression, self.has_colour_profile = first.compression, first.has_colour_profile
        self._leftovers = Leftovers()

    def read(self, x_level0: int, y_level0: int, level: int, width_px: int, height_px: int) -> RGB:
        x, y, side = x_level0, y_level0, self.tile_file_px
        region = np.full((height_px, width_px, 3), 255, np.uint8)
        tops, lefts = (
            range(y - y % side, y + height_px, side),
            range(x - x % side, min(x + width_px, self.width_px), side),
        )
        for top, left in itertools.product(tops, lefts):
            if (number := self.tile_file_at(left, top)) is not None:
                x0, x1, y0, y1 = (
                    max(x, left),
                    min(x + width_px, left + side),
                    max(y, top),
                    min(y + height_px, top + side),
                )
                tile = self._leftovers.take(number, (x1 - x0) * (y1 - y0), self._tile)
                part = tile[y0 - top : y1 - top, x0 - left : x1 - left]
                region[y0 - y : y1 - y, x0 - x : x1 - x] = part
        return region

    def _tile(self, number: int) -> RGB:
        with _said_of(self._paths[number]):
            pixels, side = _decoded(self._paths[number]), self.tile_file_px
            if pixels.shape[:2] != (side, side):
                raise SlideError(
                    f"is {pixels.shape[1]} x {pixels.shape[0]} px, not {side} x {side}. A folder's tiles must be "
                    "squares of one size: remove the others, or give each image a row of its own.",
                    "uneven_tiles",
                )
            return pixels


def _decoded(path: Path) -> RGB:
    with _opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            check_jpeg(path.read_bytes())
        elif image.info.get("compression") == "jpeg" and image.mode == "RGB":
            with tifffile.TiffFile(path) as tiff:
                return TiffLevel(tiff.pages.first).read(0, 0, *image.size)
        elif image.format == "PNG":
            with Image.open(path) as unread:
                unread.verify()  # its checksums, which decoding skips
        return on_white(image)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    with as_slide_error():
        try:
            with Image.open(path, formats=PLAIN_FORMATS) as image:
                if math.prod(image.size) > MAX_PIXELS_AT_ONCE:
                    raise too_large_at_once()
                if path.stat().st_size > MAX_PLAIN_IMAGE_BYTES:
                    raise SlideError("is a plain image of over 1 GiB, the limit. Save it as a tiled TIFF.", "too_large")
                if image.mode not in PLAIN_MODES:
                    raise not_brightfield(f"has {image.mode} pixels", "If it is H&E, save it as 8-bit RGB.")
                yield image
        except Image.DecompressionBombError:
            raise too_large_at_once() from None
        except UnidentifiedImageError:
            raise SlideError(
                "is not a slide that OpenSlide reads, nor an OME-TIFF, PNG, JPEG or TIFF image. It may be cut short: "
                "copy it again, or convert it.",
                "unreadable_slide",
            ) from None


@contextmanager
def _said_of(tile: Path) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        raise SlideError(f"has the tile '{tile.name}', which {error}", error.reason) from None
