"""Brings pixels to a smaller or larger size."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.compiled import compiled


def resized(square: RGB, size_px: int) -> RGB:
    """A whole factor is averaged by area, as scanners build their own pyramids."""
    factor, remainder = divmod(len(square), size_px)
    square = np.ascontiguousarray(square)
    if remainder:
        return np.array(Image.fromarray(square).resize((size_px, size_px), Image.Resampling.LANCZOS))
    if factor == 2:  # a 40x slide, where Pillow gives the same pixels several times slower
        return _halved(square.reshape(len(square), -1)).reshape(size_px, size_px, 3)
    return square if factor == 1 else np.array(Image.fromarray(square).reduce(factor))


@compiled
def _halved(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    half = np.empty((rows.shape[0] // 2, rows.shape[1] // 2), np.uint8)
    for y in range(len(half)):
        upper, lower, out = rows[2 * y], rows[2 * y + 1], half[y]
        for x in range(out.size // 3):
            for channel in range(3):
                left = 6 * x + channel
                out[3 * x + channel] = (upper[left] + upper[left + 3] + lower[left] + lower[left + 3] + 2) >> 2
    return half
