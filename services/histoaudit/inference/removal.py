"""Which tiles leave a bag in the feature check, and which leave it in each control."""

import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging.arrays import Mask

SHARE_ROUNDING = 1e-6


def kept_tiles(shares: NDArray[np.float64], draws: int, rng: np.random.Generator) -> Mask:
    """(1 + draws, tiles): the bag without the tiles richer in the feature than its mean, then without as many others.

    That takes all of a lesion, however large, or about the more cellular half of a bag, and never empties it. A tile
    whose share is NaN was not examined. It always stays, or being examined would pass for holding the feature.
    """
    examined = np.flatnonzero(~np.isnan(shares))
    kept = np.ones((1 + draws, len(shares)), bool)
    if len(examined):
        poor = shares[examined] <= shares[examined].mean() + SHARE_ROUNDING
        kept[:, examined] = poor
        kept[1:, examined] = rng.permuted(kept[1:, examined], axis=1)
    return kept


def is_comparable(shares: NDArray[np.float64], kept: Mask) -> bool:
    """Not if the bag keeps the feature while others lose it: it was not examined, or holds it evenly throughout."""
    return not kept.all() or np.fmax.reduce(shares) <= SHARE_ROUNDING
