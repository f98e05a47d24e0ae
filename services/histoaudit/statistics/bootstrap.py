"""The paper's bootstrap, which resamples rows as if they were independent. Tiles of one patient are not."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

from histoaudit.core.paper import BOOTSTRAPS, Bootstrapped
from histoaudit.statistics.jackknife import ALPHA, Values

CHANCE = 0.5
PARTS = 8  # each with its own stream of draws, so that the number of threads changes nothing
MIN_ROWS_FOR_THREADS = 20_000

# Twice the rightly ordered pairs; positives and negatives; and those of each that are called negative.
Tally = tuple[np.int64, np.int64, np.int64, np.int64, np.int64]


@dataclass(frozen=True)
class Replicated:
    value: float
    replicates: Values  # NaN where a resample lacks a class that is needed

    def __sub__(self, other: Replicated) -> Replicated:
        return Replicated(self.value - other.value, self.replicates - other.replicates)

    def skill(self, share: float = 1.0) -> Replicated:
        return Replicated(share * (self.value - CHANCE), share * (self.replicates - CHANCE))

    def p_above(self, null: float) -> float:
        usable = self.replicates[~np.isnan(self.replicates)]
        return float(1 + np.count_nonzero(usable <= null + 1e-12)) / (1 + len(usable))

    def summary(self, null: float = CHANCE) -> Bootstrapped:
        low, high = np.nanquantile(self.replicates, [ALPHA / 2, 1 - ALPHA / 2])
        return Bootstrapped(value=self.value, low=low, high=high, p=self.p_above(null))


def bootstrap(logits: ArrayLike, labels: ArrayLike, seed: list[int], threads: int = 1) -> dict[str, Replicated]:
    """The metrics that these rows allow. One seed draws the same rows from lists of one length, which pairs them."""
    cells, first_called = _cells(np.asarray(logits, float), np.asarray(labels, bool))
    width = int(cells.max() | 1) + 1

    def resampled(part: np.random.SeedSequence) -> list[Tally]:
        bits, words = np.random.SFC64(part), (len(cells) + 1) // 2
        return [
            _resample(cells, width, first_called, bits.random_raw(words).view(np.uint32))
            for _ in range(BOOTSTRAPS // PARTS)
        ]

    with ThreadPoolExecutor(threads if len(cells) > MIN_ROWS_FOR_THREADS else 1) as pool:
        parts = list(pool.map(resampled, np.random.SeedSequence(seed).spawn(PARTS)))
    observed = _tally(np.bincount(cells, minlength=width).astype(np.uint32), first_called)
    twice_wins, positives, negatives, missed, cleared = np.vstack([observed, *parts]).T
    with np.errstate(invalid="ignore"):
        sensitivity, specificity = (positives - missed) / positives, cleared / negatives
        metrics = {
            "auroc": twice_wins / (2 * positives * negatives),
            "weighted_accuracy": (sensitivity + specificity) / 2,
            "sensitivity": sensitivity,
            "specificity": specificity,
        }
    return {name: Replicated(float(each[0]), each[1:]) for name, each in metrics.items() if not np.isnan(each[0])}


def _cells(logits: Values, labels: NDArray[np.bool_]) -> tuple[NDArray[np.uint32], int]:
    """Each row's 2 x rank + label, and the first rank that is called positive. Rows are sorted only this once.

    Neighbouring scores of one class share a rank: no metric tells them apart, and fewer counts stay in the cache.
    """
    levels, level = np.unique(logits, return_inverse=True)
    positive_share = np.bincount(level, labels) / np.bincount(level)
    called = levels >= 0  # a logit of 0 is a score of 0.5
    rank = np.cumsum(np.r_[False, (np.diff(positive_share) != 0) | (positive_share[1:] % 1 > 0) | np.diff(called)])
    return (2 * rank[level] + labels).astype(np.uint32), int(rank[called][0] if called.any() else rank[-1] + 1)


@numba.njit(nogil=True, cache=True)
def _resample(cells: NDArray[np.uint32], width: int, first_called: int, draws: NDArray[np.uint32]) -> Tally:
    """A draw is a fraction of 2**32."""
    counts, rows = np.zeros(width, np.uint32), np.uint64(len(cells))
    for draw in draws[: len(cells)]:
        counts[cells[(draw * rows) >> np.uint64(32)]] += np.uint32(1)
    return _tally(counts, first_called)


@numba.njit(nogil=True, cache=True)
def _tally(counts: NDArray[np.uint32], first_called: int) -> Tally:
    twice_wins = positives = negatives = missed = cleared = np.int64(0)
    for rank in range(len(counts) // 2):
        negative, positive = np.int64(counts[2 * rank]), np.int64(counts[2 * rank + 1])
        twice_wins += positive * (2 * negatives + negative)
        positives += positive
        negatives += negative
        if rank < first_called:
            missed, cleared = positives, negatives
    return twice_wins, positives, negatives, missed, cleared
