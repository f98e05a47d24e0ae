"""Finds green, blue and black pen marks in tiles that have not been normalised. Red ink looks like blood."""

import numpy as np
import scipy  # it loads ndimage at the first use, which most tiling never reaches
from numpy.typing import NDArray

from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.compiled import compiled

GREEN_OVER_RED = 20  # both stains absorb green most, so H&E never lets through much more green than red
BLACK_LEVEL = 45
MIN_STROKE_UM = 8.0
MIN_SHARE = 0.01


def ink_mask(tile: RGB, mpp: float) -> Mask | None:
    """None if the tile has no ink."""
    coloured = ink_coloured(tile)
    if np.count_nonzero(coloured) < MIN_SHARE * coloured.size:
        return None
    # Only where most of a stroke's width is ink-coloured: single dark nuclei are not ink.
    mask: Mask = scipy.ndimage.uniform_filter(coloured.astype(np.float32), max(3, round(MIN_STROKE_UM / mpp))) > 0.5
    return mask if np.count_nonzero(mask) >= MIN_SHARE * mask.size else None


def ink_coloured(pixels: RGB) -> Mask:
    return _ink_coloured(np.ascontiguousarray(pixels).reshape(-1)).reshape(pixels.shape[:2])


@compiled
def _ink_coloured(flat: NDArray[np.uint8]) -> NDArray[np.bool_]:
    coloured = np.empty(flat.size // 3, np.bool_)
    for i in range(coloured.size):
        red, green, blue = np.int16(flat[3 * i]), np.int16(flat[3 * i + 1]), np.int16(flat[3 * i + 2])
        coloured[i] = (green - red > GREEN_OVER_RED) | (max(red, green, blue) < BLACK_LEVEL)
    return coloured
