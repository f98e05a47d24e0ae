"""Reads Aperio's JPEG tiles directly: OpenSlide's pixels, with each stored tile decoded once and no alpha."""

import itertools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile

from histoaudit.imaging.arrays import RGB

COLORSPACES = (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
JFIF_MARKER = b"\xff\xe0"
ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"  # all but its last byte: 0 for RGB, 1 for YCbCr


class AperioJpegLevels:
    def __init__(self, path: Path, level_sizes_px: Sequence[tuple[int, int]]) -> None:
        self._tiff = tifffile.TiffFile(path)
        self._lock = threading.Lock()
        pages = [page.aspage() for page in self._tiff.pages]
        by_size = {(page.imagewidth, page.imagelength): page for page in pages[::-1] if _is_complete_jpeg(page)}
        self._pages = {level: by_size[size] for level, size in enumerate(level_sizes_px) if size in by_size}

    def has(self, level: int) -> bool:
        return level in self._pages

    def read(self, level: int, x: int, y: int, width: int, height: int) -> RGB:
        """All arguments are in pixels of `level`."""
        page = self._pages[level]
        right, bottom = min(x + width, page.imagewidth), min(y + height, page.imagelength)
        region = np.empty((height, width, 3), np.uint8)
        region[max(bottom - y, 0) :] = region[:, max(right - x, 0) :] = 255
        if right <= x or bottom <= y:
            return region
        tops = range(y - y % page.tilelength, bottom, page.tilelength)
        lefts = range(x - x % page.tilewidth, right, page.tilewidth)
        for top, left in itertools.product(tops, lefts):
            x0, x1 = max(x, left), min(right, left + page.tilewidth)
            y0, y1 = max(y, top), min(bottom, top + page.tilelength)
            stored = self._decode(page, left, top)
            region[y0 - y : y1 - y, x0 - x : x1 - x] = stored[y0 - top : y1 - top, x0 - left : x1 - left]
        return region

    def close(self) -> None:
        self._tiff.close()

    def _decode(self, page: tifffile.TiffPage, left: int, top: int) -> RGB:
        tiles_across = -(-page.imagewidth // page.tilewidth)
        number = top // page.tilelength * tiles_across + left // page.tilewidth
        with self._lock:
            self._tiff.filehandle.seek(page.dataoffsets[number])
            data = self._tiff.filehandle.read(page.databytecounts[number])
        # Aperio keeps the tables apart from the tiles, and leaves it to the TIFF tags to say RGB or YCbCr.
        tables = (page.jpegtables or b"")[2:-2]
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        if is_rgb and data[2:4] == JFIF_MARKER:  # which would overrule that
            data = data[:2] + data[4 + int.from_bytes(data[4:6]) :]
        stream = data[:2] + ADOBE_MARKER + bytes([not is_rgb]) + tables + data[2:]
        # Strict, as OpenSlide is: other decoders make up pixels for damaged data and say nothing.
        return np.asarray(simplejpeg.decode_jpeg(stream, strict=True))


def _is_complete_jpeg(page: tifffile.TiffPage) -> bool:
    """OpenSlide makes up missing tiles from other levels, so such levels are left to it."""
    return (
        page.is_tiled
        and page.compression == tifffile.COMPRESSION.JPEG
        and page.photometric in COLORSPACES
        and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        and (page.samplesperpixel, page.bitspersample) == (3, 8)
        and all(page.databytecounts)
    )
