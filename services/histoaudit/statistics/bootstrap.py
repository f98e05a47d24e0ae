"""The paper's bootstrap, which resamples rows as if they were independent. Tiles of one patient are not."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from histoaudit.core.paper import BOOTSTRAPS, Bootstrapped
from histoaudit.statistics.jackknife import ALPHA, Values

CHANCE = 0.5
MAX_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class Replicated:
    value: float
    replicates: Values  # NaN where a resample lacks a class that is needed

    def __sub__(self, other: "Replicated") -> "Replicated":
        return Replicated(self.value - other.value, self.replicates - other.replicates)

    def skill(self, share: float = 1.0) -> "Replicated":
        return Replicated(share * (self.value - CHANCE), share * (self.replicates - CHANCE))

    def p_above(self, null: float) -> float:
        usable = self.replicates[~np.isnan(self.replicates)]
        return float(1 + np.count_nonzero(usable <= null + 1e-12)) / (1 + len(usable))

    def summary(self, null: float = CHANCE) -> Bootstrapped:
        low, high = np.nanquantile(self.replicates, [ALPHA / 2, 1 - ALPHA / 2])
        return Bootstrapped(value=self.value, low=low, high=high, p=self.p_above(null))


def bootstrap(logits: ArrayLike, labels: ArrayLike, seed: list[int]) -> dict[str, Replicated]:
    """The metrics that these rows allow. One seed draws the same rows from lists of one length, which pairs them."""
    levels, rank = np.unique(np.asarray(logits, float), return_inverse=True)
    cells, rng = 2 * rank + np.asarray(labels, bool), np.random.default_rng(seed)
    chunk = max(1, MAX_CHUNK_CELLS // len(cells))
    parts = [_metrics(cells[None], levels)]
    for done in range(0, BOOTSTRAPS, chunk):
        parts.append(
            _metrics(cells[rng.integers(len(cells), size=(min(chunk, BOOTSTRAPS - done), len(cells)))], levels)
        )
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: Replicated(float(each[0]), each[1:]) for name, each in joined.items() if not np.isnan(each[0])}


def _metrics(cells: np.ndarray, levels: Values) -> dict[str, Values]:
    """One value for each resample, from its count of each class at each distinct score. Nothing is sorted again."""
    draws, width = len(cells), 2 * len(levels)
    counts = np.bincount((cells + width * np.arange(draws)[:, None]).ravel(), minlength=draws * width)
    negative, positive = counts.reshape(draws, -1, 2).transpose(2, 0, 1)
    called = np.searchsorted(levels, 0.0)  # a logit of 0 is a score of 0.5
    positives, negatives = positive.sum(axis=1), negative.sum(axis=1)
    wins = np.einsum("ij,ij->i", positive, 2 * negative.cumsum(axis=1) - negative) / 2
    with np.errstate(invalid="ignore"):
        sensitivity = positive[:, called:].sum(axis=1) / positives
        specificity = negative[:, :called].sum(axis=1) / negatives
        return {
            "auroc": wins / (positives * negatives),
            "weighted_accuracy": (sensitivity + specificity) / 2,
            "sensitivity": sensitivity,
            "specificity": specificity,
        }
