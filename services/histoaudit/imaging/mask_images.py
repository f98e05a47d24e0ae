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
MAX_BLACK_LEVEL, WHITE_FROM_LEVEL = 15, 240
WHITES = (255, 65535)
FULL_SHARE = 0.99  # of white pixels, in a mask of a feature that fills the image
MAX_TINT_LEVELS = 15  # between the channels of a grey pixel
MAX_GREY_SHARE = 0.5  # of the pixels that are not black, in a mask of black and white with soft edges
MANY_GREYS = "has many grey levels"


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
        is_deep, is_lossy = image.mode == "F" or image.mode.startswith("I"), image.format == "JPEG"
        levels = np.asarray(image) if is_deep or _has_black_at_index_0(image) else _brightness(image, path)
    is_white = np.isin(levels, WHITES) if is_deep else levels >= WHITE_FROM_LEVEL
    if levels.min() != 0 and is_white.mean() < FULL_SHARE:
        raise _unclear(path, "has no black background")
    if len(used := np.unique(levels[levels > 0])) <= 1:
        return np.asarray(levels > 0)
    if used[-1] in WHITES and used[-2] < HALF_LEVEL:
        raise _unclear(path, "has both small numbers and white, which often means 'ignore'")
    if is_deep or (used[-1] < HALF_LEVEL and not is_lossy):
        if (used % 1).any() or _is_mottled(levels):
            raise _unclear(path, MANY_GREYS)
        return np.asarray(levels > 0)
    if not is_white.any() or np.mean(~is_white[levels > MAX_BLACK_LEVEL]) > MAX_GREY_SHARE:
        raise _unclear(path, MANY_GREYS)
    return np.asarray(levels >= HALF_LEVEL)


def _has_black_at_index_0(image: Image.Image) -> bool:
    """Then a palette's indices are the numbers. An optimiser may put any colour first."""
    return image.mode == "P" and not image.has_transparency_data and not any((image.getpalette() or [])[:3])


def _brightness(image: Image.Image, path: Path) -> NDArray[np.uint8]:
    """What is transparent is background, even around black."""
    *colours, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
    brightest, darkest = (np.minimum(pick.reduce(colours), alpha) for pick in (np.maximum, np.minimum))
    if not brightest.any() and not alpha.all():
        return np.asarray(alpha)
    if darkest.max() >= WHITE_FROM_LEVEL and (brightest - darkest).max() > MAX_TINT_LEVELS:
        raise _unclear(path, "has both colour and white")
    return np.asarray(brightest)


def _is_mottled(numbers: NDArray[np.uint8]) -> bool:
    """Neighbours in an object share its number. In a map of probabilities they seldom do."""
    left, right = numbers[:, :-1], numbers[:, 1:]
    inside = (left > 0) & (right > 0)
    return bool(np.count_nonzero(inside & (left != right)) > MAX_GREY_SHARE * np.count_nonzero(inside))


def _unclear(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: {cause}, so it is not clear which pixels are the feature. Save it as white on black.", "bad_mask"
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
    except OSError, ValueError, SyntaxError:
        raise InputError(f"{path}: is not a whole PNG, TIFF or JPEG image. Save it again.", "bad_mask") from None
