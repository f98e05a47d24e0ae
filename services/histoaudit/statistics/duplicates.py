"""Finds slides that show the same tissue, even if one is re-saved, recoloured, rescaled, mirrored or shifted."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from histoaudit.core.recipes import BACKGROUND_GREY

CANDIDATES = 3
COARSE_STEP_PX = 4
MAX_SHIFT_SHARE = 0.15
MIN_CORRELATION = 0.55
FLAT_GREY_LEVELS = 1.0
OUTLINE_PX = 4
MIN_INTERIOR_SHARE = 0.25
BLOCK_SLIDES = 256

Pictures = NDArray[np.float32]


def near_duplicates(fingerprints: Sequence[bytes]) -> list[tuple[int, int]]:
    """Pairs of positions. A fingerprint is a square grey picture of a slide's tissue."""
    if len(fingerprints) < 2:
        return []
    side = math.isqrt(len(fingerprints[0]))
    textures = np.stack([_texture(np.frombuffer(each, np.uint8).reshape(side, side)) for each in fingerprints])
    pairs = {
        (min(first, second), max(first, second))
        for first, second, turn in _candidates(textures)
        if _best_correlation(_turned(textures[first], turn), textures[second]) >= MIN_CORRELATION
    }
    return sorted(pairs)


def _texture(grey: NDArray[np.uint8]) -> Pictures:
    """Detail at even contrast, and without the tissue's outline, which all cores of one punch share."""
    levels = grey.astype(np.float32)
    detail = ndimage.gaussian_filter(levels, 0.8) - ndimage.gaussian_filter(levels, 2.5)
    texture = detail / (np.sqrt(ndimage.gaussian_filter(detail**2, 2.5)) + FLAT_GREY_LEVELS)
    interior = ndimage.binary_erosion(
        ndimage.binary_fill_holes(grey < BACKGROUND_GREY), iterations=OUTLINE_PX, border_value=1
    )
    return np.asarray(texture * interior if interior.mean() >= MIN_INTERIOR_SHARE else texture)


def _candidates(textures: Pictures) -> list[tuple[int, int, int]]:
    """Each slide's nearest others at low resolution, and the turn that brings it closest."""
    smooth = ndimage.gaussian_filter(textures, (0, COARSE_STEP_PX / 2, COARSE_STEP_PX / 2))
    count, cells = len(textures), textures.shape[1] // COARSE_STEP_PX
    coarse = smooth.reshape(count, cells, COARSE_STEP_PX, cells, COARSE_STEP_PX).mean(axis=(2, 4))
    coarse /= np.linalg.norm(coarse, axis=(1, 2), keepdims=True) + 1e-9
    found = []
    for start in range(0, count, BLOCK_SLIDES):
        block = coarse[start : start + BLOCK_SLIDES]
        likeness = np.stack(
            [_turned(block, turn).reshape(len(block), -1) @ coarse.reshape(count, -1).T for turn in range(8)]
        )
        likeness[:, range(len(block)), range(start, start + len(block))] = -np.inf
        nearest = np.argsort(-likeness.max(axis=0), axis=1)[:, : min(CANDIDATES, count - 1)]
        found += [
            (start + row, int(other), int(likeness[:, row, other].argmax()))
            for row in range(len(block))
            for other in nearest[row]
        ]
    return found


def _turned(pictures: Pictures, turn: int) -> Pictures:
    return np.rot90(pictures if turn < 4 else pictures[..., ::-1], turn, axes=(-2, -1))


def _best_correlation(first: Pictures, second: Pictures) -> float:
    reach = round(MAX_SHIFT_SHARE * len(first))
    padded = (fft.next_fast_len(len(first) + reach, real=True),) * 2
    by_shift = fft.irfft2(fft.rfft2(first, padded) * fft.rfft2(second, padded).conj(), padded)
    shifts = np.arange(-reach, reach + 1)
    return float(by_shift[np.ix_(shifts, shifts)].max() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
