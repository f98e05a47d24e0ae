"""Shortcuts to plant on purpose, as a scanner, a stainer or a pen would leave them."""

from collections.abc import Callable

import imagecodecs
import numpy as np
import scipy

from histoaudit.imaging.arrays import RGB

TINT_DENSITY_GAIN = (1.3, 1.0, 0.8)  # turns both stains bluer, and leaves the glass as it is
BLUR_SIGMA_PX = 1.2
INK_TRANSMITTANCE = (0.25, 0.95, 0.55)  # a green marker
INK_WIDTH_SHARE = 0.2
COMPRESSION_QUALITY = 20


def _tint(tile: RGB, rng: np.random.Generator) -> RGB:
    table = 255 * (np.arange(256)[:, None] / 255) ** np.array(TINT_DENSITY_GAIN)
    return np.asarray(table.round().astype(np.uint8)[tile, np.arange(3)])


def _blur(tile: RGB, rng: np.random.Generator) -> RGB:
    blurred = scipy.ndimage.gaussian_filter(tile, (BLUR_SIGMA_PX, BLUR_SIGMA_PX, 0), output=np.float32)
    return np.asarray(blurred.round(), np.uint8)


def _ink(tile: RGB, rng: np.random.Generator) -> RGB:
    y, x = np.indices(tile.shape[:2]) / len(tile) - 0.5
    angle = rng.uniform(0, np.pi)
    stroke = np.abs(x * np.cos(angle) + y * np.sin(angle) - rng.uniform(-0.25, 0.25)) < INK_WIDTH_SHARE / 2
    return np.where(stroke[..., None], tile * np.array(INK_TRANSMITTANCE), tile).astype(np.uint8)


def _compression(tile: RGB, rng: np.random.Generator) -> RGB:
    coded = imagecodecs.jpeg8_encode(tile, level=COMPRESSION_QUALITY, subsampling="420")
    return np.asarray(imagecodecs.jpeg8_decode(coded))


MARKS: dict[str, Callable[[RGB, np.random.Generator], RGB]] = {
    "tint": _tint,
    "blur": _blur,
    "ink": _ink,
    "compression": _compression,
}
