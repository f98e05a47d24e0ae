"""Reads users' masks: images of instance or type numbers, or of where a feature is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.core.errors import InputError
from histoaudit.imaging.arrays import Mask
from histoaudit.imaging.header import MAX_PIXELS_AT_ONCE
from histoaudit.imaging.plain_images import PLAIN_FORMATS

HALF_LEVEL = 128
WHITE_FROM_LEVEL = 240
MAX_GREY_SHARE = 0.5  # of the pixels that are not black, in a mask of black and white with soft edges


def read_numbers(path: Path) -> NDArray[np.int64]:
    with _opened(path) as image:
        if image.format == "JPEG" or image.mode not in ("1", "L", "P", "I", "I;16", "I;16B"):
            raise InputError(
                f"{path}: is a {image.mode} {image.format}, which cannot hold exact numbers. Save it as a PNG or "
                "TIFF of one channel.",
                "bad_mask",
            )
        return np.asarray(image, np.int64)


def read_mask(path: Path) -> Mask:
    """White on black, perhaps with soft edges, or numbers in which 0 is the background."""
    with _opened(path) as image:
        if image.mode == "1" or image.mode.startswith("I"):
            return np.asarray(image) > 0
        if image.mode in ("L", "P"):
            levels = np.asarray(image)
        else:
            *colours, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
            levels = np.minimum(np.maximum.reduce(colours), alpha)
        if image.mode == "F":
            raise _unclear(path)
    bright = levels >= HALF_LEVEL
    if not bright.any():
        return np.asarray(levels > 0)
    if np.mean(levels[levels >= 256 - WHITE_FROM_LEVEL] < WHITE_FROM_LEVEL) > MAX_GREY_SHARE:
        raise _unclear(path)
    return np.asarray(bright)


def _unclear(path: Path) -> InputError:
    return InputError(
        f"{path}: has many grey levels, so it is not clear which pixels are the feature. Save it as white on black.",
        "bad_mask",
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=PLAIN_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS_AT_ONCE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(
            f"{path}: has over {MAX_PIXELS_AT_ONCE:,} pixels. Save it smaller, or as GeoJSON.", "too_large"
        ) from None
    except (OSError, ValueError, SyntaxError):
        raise InputError(f"{path}: is not a whole PNG, TIFF or JPEG image. Save it again.", "bad_mask") from None
