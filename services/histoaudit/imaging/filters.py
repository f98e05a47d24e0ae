"""The paper's tile filters, on the grey levels that Pillow's convert("L") gives."""

import numpy as np
from numpy.typing import NDArray

from histoaudit.core.recipes import BACKGROUND_GREY
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.compiled import compiled

MAX_BACKGROUND_SHARE = 0.5
MIN_CONTRAST_SHARE = 0.05  # of the grey range, between the 1st and 99th percentile


def rejection(tile: RGB) -> str | None:
    """Why the tile is dropped, or None if it is kept."""
    grey = grey_levels(tile).ravel()
    if np.count_nonzero(grey >= BACKGROUND_GREY) > MAX_BACKGROUND_SHARE * grey.size:
        return "background"
    dark, bright = np.searchsorted(_histogram(grey).cumsum(), [0.01 * grey.size, 0.99 * grey.size])
    return "low_contrast" if bright - dark < MIN_CONTRAST_SHARE * 255 else None


def tissue_mask(tile: RGB) -> Mask:
    return grey_levels(tile) < BACKGROUND_GREY


def grey_levels(pixels: RGB) -> NDArray[np.uint8]:
    return _grey(np.ascontiguousarray(pixels).reshape(-1)).reshape(pixels.shape[:-1])


@compiled
def _grey(channels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    grey = np.empty(channels.size // 3, np.uint8)
    for i in range(grey.size):
        luma = 19595 * np.int32(channels[3 * i]) + 38470 * np.int32(channels[3 * i + 1])
        grey[i] = (luma + 7471 * np.int32(channels[3 * i + 2]) + 0x8000) >> 16
    return grey


@compiled
def _histogram(grey: NDArray[np.uint8]) -> NDArray[np.int64]:
    counts = np.zeros(256, np.int64)
    for level in grey:
        counts[level] += 1
    return counts
