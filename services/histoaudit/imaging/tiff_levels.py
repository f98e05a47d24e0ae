"""Reads one level of a TIFF by region. JPEG tiles give OpenSlide's pixels, each decoded once and with no alpha."""

import functools
import itertools
import logging
import os
from collections.abc import Iterator

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG

from histoaudit.core.errors import SlideError
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.damage import LOST_SECTOR, check_jpeg2000
from histoaudit.imaging.header import not_brightfield, on_white, require_within_limits
from histoaudit.imaging.leftovers import Leftovers

COLORSPACES = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
JPEG2000 = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
LOSSLESS = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.LZW, COMPRESSION.ZSTD)
JPEG2000_START = b"\xff\x4f\xff\x51"  # then two short numbers, the width and the height
JFIF_MARKER = b"\xff\xe0"
ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # all but its last byte: 0 for RGB, 1 for YCbCr
MAX_PAGES = 1000
MAX_PADDING_BYTES = 16

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its warnings name files, and so patients


class TiffLevel:
    """All places and sizes are in this level's pixels. A strip counts as a tile."""

    def __init__(self, page: tifffile.TiffPage, tags_overrule_jfif: bool = False) -> None:
        self.page, self._tags_overrule_jfif = page, tags_overrule_jfif
        self.size_px = page.imagewidth, page.imagelength
        self._width, self._height = _tile_size_px(page)
        self._across, self._down = -(-page.imagewidth // self._width), -(-page.imagelength // self._height)
        self._planes = 1 if page.planarconfig == PLANARCONFIG.CONTIG else page.samplesperpixel
        if not len(page.dataoffsets) == len(page.databytecounts) >= self._across * self._down * self._planes:
            raise ValueError("its list of tiles is cut short")
        self._leftovers = Leftovers()

    @functools.cached_property
    def equals_openslide(self) -> bool:
        """OpenSlide makes up missing tiles from other levels."""
        return self._is_plain_rgb and all(self.page.databytecounts)

    @functools.cached_property
    def _is_plain_rgb(self) -> bool:
        page = self.page
        is_jpeg = page.compression == COMPRESSION.JPEG and page.photometric in COLORSPACES
        is_rgb = page.compression in (*LOSSLESS, COMPRESSION.APERIO_JP2000_RGB) and page.photometric == PHOTOMETRIC.RGB
        return (is_jpeg or is_rgb) and (self._planes, page.samplesperpixel, page.bitspersample) == (1, 3, 8)

    def read(self, x: int, y: int, width: int, height: int) -> RGB:
        right, bottom = min(x + width, self.size_px[0]), min(y + height, self.size_px[1])
        region = np.empty((height, width, 3), np.uint8)
        region[max(bottom - y, 0) :] = region[:, max(right - x, 0) :] = 255
        for number, left, top in self._touched(x, y, width, height):
            x0, x1 = max(x, left), min(right, left + self._width)
            y0, y1 = max(y, top), min(bottom, top + self._height)
            tile = self._leftovers.take(number, (x1 - x0) * (y1 - y0), self._decoded)
            region[y0 - y : y1 - y, x0 - x : x1 - x] = tile[y0 - top : y1 - top, x0 - left : x1 - left]
        return region

    def check(self, x: int, y: int, width: int, height: int) -> None:
        """For a region that OpenSlide will read: raises ValueError for the damage that it passes over."""
        for number, _, _ in self._touched(x, y, width, height):
            if LOST_SECTOR in self._stored(number) and self._is_plain_rgb:
                self._decoded(number)

    def stored_tiles(self, downsample: float) -> NDArray[np.int64]:
        rows, columns = np.indices((self._down, self._across)).reshape(2, -1) + 0.5
        centres = np.c_[columns * self._width, rows * self._height] * downsample
        return np.asarray(np.c_[centres, self.page.databytecounts[: len(rows)]], np.int64)

    def _touched(self, x: int, y: int, width: int, height: int) -> Iterator[tuple[int, int, int]]:
        """Each tile's number, left and top."""
        right, bottom = min(x + width, self.size_px[0]), min(y + height, self.size_px[1])
        if right > x and bottom > y:
            tops, lefts = (
                range(y - y % self._height, bottom, self._height),
                range(x - x % self._width, right, self._width),
            )
            for top, left in itertools.product(tops, lefts):
                yield top // self._height * self._across + left // self._width, left, top

    def _decoded(self, number: int) -> RGB:
        planes = [self._stored(number + plane * self._across * self._down) for plane in range(self._planes)]
        if not any(planes):  # never scanned
            return np.full((self._height, self._width, 3), 255, np.uint8)
        if not all(planes):
            raise ValueError("a tile lacks a colour")
        decoded = [self._samples(data, number) for data in planes]
        pixels = decoded[0] if len(decoded) == 1 else np.dstack(decoded)
        return pixels if pixels.shape[2] == 3 else on_white(Image.fromarray(pixels))

    def _samples(self, data: bytes, number: int) -> NDArray[np.uint8]:
        if self.page.compression in JPEG2000 and data.startswith(JPEG2000_START):
            self._require_no_larger(int.from_bytes(data[12:16]), int.from_bytes(data[8:12]))
        if self.page.compression != COMPRESSION.JPEG:
            return np.asarray(self.page.decode(data, number)[0], np.uint8)[0, ...]
        # The tables may lie apart from the tiles, and it may be left to the tags to say RGB or YCbCr.
        tables, is_rgb = (self.page.jpegtables or b"")[2:-2], self.page.photometric == PHOTOMETRIC.RGB
        if self._tags_overrule_jfif and is_rgb and data[2:4] == JFIF_MARKER:
            data = data[:2] + data[4 + int.from_bytes(data[4:6]) :]
        stream = data[:2] + ADOBE_MARKER + bytes([not is_rgb]) + tables + data[2:]
        self._require_no_larger(*simplejpeg.decode_jpeg_header(stream)[:2])
        # Strict, as OpenSlide is: other decoders make up pixels for damaged data and say nothing.
        return np.asarray(simplejpeg.decode_jpeg(stream, "RGB" if self._planes == 1 else "GRAY", strict=True))

    def _require_no_larger(self, height: int, width: int) -> None:
        if height > self._height or width > self._width:
            raise ValueError("a tile is larger than its header says")

    def _stored(self, number: int) -> bytes:
        offset, length = self.page.dataoffsets[number], self.page.databytecounts[number]
        if not length:
            if self._orphaned(offset):
                raise ValueError("a tile is stored, but its length is erased")
            return b""
        file = self.page.parent.filehandle
        if not offset or offset + length > file.size:
            raise ValueError("a tile lies outside the file")
        data = os.pread(file.fileno(), length, offset)  # no shared position, so threads and forks are safe
        if self.page.compression in JPEG2000:
            check_jpeg2000(data)
        return data

    def _orphaned(self, offset: int) -> bool:
        """Writers give a tile that was never scanned the offset 0, or that of the next tile."""
        later = self._starts[np.searchsorted(self._starts, offset) :]
        return bool(offset and later.size and later[0] - offset > MAX_PADDING_BYTES)

    @functools.cached_property
    def _starts(self) -> NDArray[np.int64]:
        return np.sort(np.asarray(self.page.dataoffsets)[np.flatnonzero(self.page.databytecounts)])


def pages_of(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    pages = [page.aspage() for page in itertools.islice(tiff.pages, MAX_PAGES + 1)]
    if len(pages) > MAX_PAGES:
        raise SlideError(f"has over {MAX_PAGES:,} pages, the limit. Export one plane.", "too_large")
    return pages


def reduced_pages(page: tifffile.TiffPage) -> list[tifffile.TiffPage]:
    """The levels that OME-TIFF keeps under a page."""
    return [each.aspage() for each in itertools.islice(page.pages or (), MAX_PAGES)]


def require_readable(page: tifffile.TiffPage) -> None:
    width, height = _tile_size_px(page)
    require_within_limits(page.imagewidth, page.imagelength, width * height)
    if page.bitspersample != 8:
        raise not_brightfield(f"has {page.bitspersample}-bit pixels", "If it is H&E, export it as 8-bit RGB.")
    if page.samplesperpixel > 4:
        raise not_brightfield(f"has {page.samplesperpixel} channels")


def _tile_size_px(page: tifffile.TiffPage) -> tuple[int, int]:
    return (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
