"""Finds the damage that decoders pass over, which would otherwise be read as flat grey or as glass."""

import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import openslide
import simplejpeg

from histoaudit.core.errors import SlideError
from histoaudit.core.files import NO_ROOM
from histoaudit.core.scratch import no_temporary_room

JPEG_DAMAGE_WORDS = ("corrupt", "premature")
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"  # JPEG 2000 ends the same way
MAX_JPEG_BYTES = 4 << 20
JPEG2000_PADDING_BYTES = 4
LOST_SECTOR = bytes(512)
NOT_ZERO = re.compile(rb"[^\0]")


def check_jpeg(data: bytes) -> None:
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:  # it also refuses rare but sound kinds of JPEG
        if any(word in str(error).lower() for word in JPEG_DAMAGE_WORDS):
            raise


def check_jpegs_within(path: Path) -> None:
    """Decodes the JPEGs in a file that hold a run of zeros. OpenSlide stops at the last pixel, and sees no fault."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        seen = 0
        while (zeros := data.find(LOST_SECTOR, seen)) >= 0:
            start = data.rfind(JPEG_START, max(seen, zeros - MAX_JPEG_BYTES), zeros)
            seen = after.start() if (after := NOT_ZERO.search(data, zeros)) else len(data)
            if start >= 0 and data.find(JPEG_END, start, zeros) < 0:
                end = data.find(JPEG_END, zeros, start + MAX_JPEG_BYTES)
                check_jpeg(data[start : (zeros if end < 0 else end) + len(JPEG_END)])
                seen = max(seen, end)


def check_jpeg2000(data: bytes) -> None:
    """JPEG 2000 has no checksum, and takes zeros for empty packets. Coded pixels never hold so many in a row."""
    coded = data.rstrip(b"\0")
    if JPEG_END not in coded[-JPEG2000_PADDING_BYTES:] or LOST_SECTOR in coded:
        raise ValueError("a JPEG 2000 tile is cut short or partly erased")


@contextmanager
def as_slide_error() -> Iterator[None]:
    """Messages here name no file: the caller knows which slide it asked for."""
    try:
        yield
    except (
        openslide.OpenSlideError,
        OSError,
        ValueError,
        RuntimeError,
        SyntaxError,
        # What tifffile and pydicom raise on a broken header:
        ArithmeticError,
        EOFError,
        LookupError,
        TypeError,
        struct.error,
    ) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:  # no fault of the slide's, so it must not be left out
            raise no_temporary_room(error) from None
        cause = getattr(error, "strerror", None) or error
        raise SlideError(f"cannot be read ({cause}). Copy or scan it again.", "unreadable_slide") from None
