"""Does the score depend on an attribute among patients with the same label?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.jackknife import Codes, Values, sums

MIN_PERMUTATIONS = 1999
ENOUGH_EXCEEDANCES = 100  # Besag and Clifford's stopping rule: a large p needs few permutations
MAX_CHUNK_PERMUTATIONS = 250
MAX_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class Leak:
    p: float
    variance_share: float  # of the within-label variance, beyond what shuffled strata explain


def leak_test(rows: Scored, strata: Codes, seed: int, smallest_alpha: float) -> Leak:
    """Shuffles the attribute within label; the statistic is the between-strata sum of squared normal scores."""
    scores, levels = _per_patient_and_label(rows, strata)
    permutations = max(MIN_PERMUTATIONS, round(20 / smallest_alpha))
    observed = float(_between_strata(scores, levels[None])[0])
    rng = np.random.default_rng(seed)
    # A patient with both labels moves as one, and only among such patients: their two scores are not independent.
    kinds = np.isnan(scores) @ np.array([1, 2])
    members = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    chunk = int(np.clip(MAX_CHUNK_CELLS // len(scores), 1, MAX_CHUNK_PERMUTATIONS))
    shuffled, exceedances = np.empty(0), 0
    while len(shuffled) < permutations and exceedances < ENOUGH_EXCEEDANCES:
        donors = np.empty((min(chunk, permutations - len(shuffled)), len(scores)), np.intp)
        for group in members:
            donors[:, group] = rng.permuted(np.tile(group, (len(donors), 1)), axis=1)
        shuffled = np.r_[shuffled, _between_strata(scores, levels.take(donors, axis=0))]
        exceedances = int(np.count_nonzero(shuffled >= observed - 1e-9))
    unexplained = np.nansum(scores**2) - shuffled.mean()
    share = (observed - shuffled.mean()) / unexplained if unexplained > 1e-9 else 0.0
    return Leak((1 + exceedances) / (1 + len(shuffled)), max(float(share), 0.0))


def _per_patient_and_label(rows: Scored, strata: Codes) -> tuple[Values, Codes]:
    """Centred normal scores (NaN for a label that the patient lacks) and commonest strata: both (patients, 2)."""
    cells, count = 2 * rows.patient + rows.label, 2 * rows.cohort_patients
    sizes = np.bincount(cells, minlength=count)
    means = np.divide(sums(cells, rows.score, count), sizes, out=np.full(count, np.nan), where=sizes > 0)
    scale = np.nanmedian(np.abs(means)) or 1.0  # equal means must tie, whatever order they were summed in
    ranks = pd.DataFrame((means / scale).round(10).reshape(-1, 2)).rank().to_numpy()
    normal = ndtri(ranks / (np.count_nonzero(sizes.reshape(-1, 2), axis=0) + 1))
    scores = normal - np.nanmean(normal, axis=0)
    width = int(strata.max()) + 1
    pairs, frequencies = np.unique(cells * width + strata, return_counts=True)
    commonest_first = pairs[np.argsort(-frequencies, kind="stable")]
    filled, first = np.unique(commonest_first // width, return_index=True)
    levels = np.zeros((rows.cohort_patients, 2), np.intp)
    levels.flat[filled] = commonest_first[first] % width
    order = np.lexsort((*levels.T, *scores.T))  # so that patients' names and order cannot change p
    order = order[~np.isnan(scores[order]).all(axis=1)]
    return scores[order], levels[order]


def _between_strata(scores: Values, levels: Codes) -> Values:
    """One statistic for each of the (draws, patients, 2) assignments of strata."""
    draws, count = len(levels), int(levels[0].max()) + 1
    total = np.zeros(draws)
    for label in range(2):
        present = ~np.isnan(scores[:, label])
        cells = (levels[:, present, label] + count * np.arange(draws)[:, None]).ravel()
        totals = sums(cells, np.tile(scores[present, label], draws), draws * count)
        total += (
            (totals**2 / np.maximum(np.bincount(cells, minlength=draws * count), 1)).reshape(draws, count).sum(axis=1)
        )
    return total
