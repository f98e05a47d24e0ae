"""Finds slides that show the same tissue, even if one is re-saved, recoloured, rescaled, mirrored or shifted."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import fft, ndimage

from histoaudit.core.calls import current_call
from histoaudit.core.recipes import BACKGROUND_GREY

CANDIDATES = 3
COARSE_STEP_PX = 4
MAX_SHIFT_SHARE = 0.15
MIN_CORRELATION = 0.55
FLAT_GREY_LEVELS = 1.0
OUTLINE_PX = 4
MIN_INTERIOR_SHARE = 0.25
BLOCK_SLIDES = 256
TEXTURES_KEPT = 4096  # each takes four times its fingerprint's memory
TURNS = range(8)  # four rotations, and those of the mirror image
FINE_PX, BROAD_PX = 0.8, 2.5  # a texture is the detail between these two blurs

Pictures = NDArray[np.float32]
Pairs = list[tuple[int, int]]  # of positions


def alike_pairs(slides: pd.DataFrame) -> Pairs:
    """By each slide's `fingerprint` or, for feature files, its `sha256`. A table of scores has neither."""
    if (likeness := slides.get("fingerprint", slides.get("sha256"))) is None:
        return []
    # Identical files first: a slide with more copies than there are candidates could otherwise hide one.
    first_alike = pd.Series(range(len(slides))).groupby(likeness.to_numpy()).transform("min")
    pairs = [(first, copy) for copy, first in enumerate(first_alike) if first != copy]
    if likeness.name == "fingerprint":
        distinct = first_alike.unique().tolist()
        pairs += [(distinct[a], distinct[b]) for a, b in near_duplicates(likeness.iloc[distinct].tolist())]
    return pairs


def near_duplicates(fingerprints: Sequence[bytes]) -> Pairs:
    """A fingerprint is a square grey picture of a slide's tissue."""
    if len(fingerprints) < 2:
        return []
    texture_of = functools.lru_cache(TEXTURES_KEPT)(_texture)
    coarse = np.stack([_coarse(texture_of(each)) for each in fingerprints])
    pairs = set()
    for first, others in enumerate(_nearest_others(coarse)):
        texture, turned = texture_of(fingerprints[first]), np.stack([_turned(coarse[first], turn) for turn in TURNS])
        for second in others:
            turn = int(np.tensordot(turned, coarse[second]).argmax())
            if _best_correlation(_turned(texture, turn), texture_of(fingerprints[second])) >= MIN_CORRELATION:
                pairs.add((min(first, second), max(first, second)))
    return sorted(pairs)


def _texture(fingerprint: bytes) -> Pictures:
    """Detail at even contrast, and without the tissue's outline, which all cores of one punch share."""
    grey = np.frombuffer(fingerprint, np.uint8).reshape(math.isqrt(len(fingerprint)), -1)
    levels = grey.astype(np.float32)
    detail = ndimage.gaussian_filter(levels, FINE_PX) - ndimage.gaussian_filter(levels, BROAD_PX)
    texture = detail / (np.sqrt(ndimage.gaussian_filter(detail**2, BROAD_PX)) + FLAT_GREY_LEVELS)
    interior = ndimage.binary_erosion(
        ndimage.binary_fill_holes(grey < BACKGROUND_GREY), iterations=OUTLINE_PX, border_value=1
    )
    return np.asarray(texture * interior if interior.mean() >= MIN_INTERIOR_SHARE else texture)


def _coarse(texture: Pictures) -> Pictures:
    """At low resolution and of length 1, so that the product of two is their correlation."""
    smooth, cells = ndimage.gaussian_filter(texture, COARSE_STEP_PX / 2), len(texture) // COARSE_STEP_PX
    coarse = smooth.reshape(cells, COARSE_STEP_PX, cells, COARSE_STEP_PX).mean(axis=(1, 3))
    return np.asarray(coarse / (np.linalg.norm(coarse) + 1e-9))


def _nearest_others(coarse: Pictures) -> Iterator[list[int]]:
    """For each slide, those most like it in any turn. Every pair is compared, a block of slides at a time."""
    everyone, count = coarse.reshape(len(coarse), -1).T, min(CANDIDATES, len(coarse) - 1)
    for start in range(0, len(coarse), BLOCK_SLIDES):
        current_call().raise_if_ended()
        block = coarse[start : start + BLOCK_SLIDES]
        likeness = np.full((len(block), len(coarse)), -np.inf, np.float32)
        for turn in TURNS:
            np.maximum(likeness, _turned(block, turn).reshape(len(block), -1) @ everyone, out=likeness)
        np.fill_diagonal(likeness[:, start:], -np.inf)
        yield from (np.argpartition(row, -count)[-count:].tolist() for row in likeness)


def _turned(pictures: Pictures, turn: int) -> Pictures:
    return np.rot90(pictures if turn < 4 else pictures[..., ::-1], turn, axes=(-2, -1))


def _best_correlation(first: Pictures, second: Pictures) -> float:
    reach = round(MAX_SHIFT_SHARE * len(first))
    padded = (fft.next_fast_len(len(first) + reach, real=True),) * 2
    by_shift = fft.irfft2(fft.rfft2(first, padded) * fft.rfft2(second, padded).conj(), padded)
    shifts = np.arange(-reach, reach + 1)
    return float(by_shift[np.ix_(shifts, shifts)].max() / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
