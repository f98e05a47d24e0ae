"""Does the score depend on an attribute among patients with the same label?"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.jackknife import Codes, Values
from histoaudit.statistics.units import commonest

MIN_PERMUTATIONS = 1999
CELLS_PER_CHUNK = 1 << 20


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
    chunk = max(1, CELLS_PER_CHUNK // len(scores))
    parts = []
    for start in range(0, permutations, chunk):
        donors = np.tile(np.arange(len(scores)), (min(chunk, permutations - start), 1))
        for kind in np.unique(kinds):
            donors[:, kinds == kind] = rng.permuted(donors[:, kinds == kind], axis=1)
        parts.append(_between_strata(scores, levels[donors]))
    shuffled = np.concatenate(parts)
    unexplained = np.nansum(scores**2) - shuffled.mean()
    share = (observed - shuffled.mean()) / unexplained if unexplained > 1e-9 else 0.0
    return Leak((1 + np.count_nonzero(shuffled >= observed - 1e-9)) / (1 + permutations), max(float(share), 0.0))


def _per_patient_and_label(rows: Scored, strata: Codes) -> tuple[Values, Codes]:
    """Centred normal scores (NaN for a label that the patient lacks) and strata: both (patients, 2)."""
    table = pd.DataFrame({"patient": rows.patient, "label": rows.label, "score": rows.score, "stratum": strata})
    means = table.groupby(["patient", "label"])["score"].mean().round(10).unstack()
    normal = ndtri(means.rank() / (means.count() + 1))
    scores = (normal - normal.mean()).to_numpy()
    levels = commonest(table, ["patient", "label"], "stratum").unstack(fill_value=0).to_numpy(np.intp)
    order = np.lexsort((*levels.T, *scores.T))  # so that patients' names and order cannot change p
    return scores[order], levels[order]


def _between_strata(scores: Values, levels: Codes) -> Values:
    """One statistic for each of the (draws, patients, 2) assignments of strata."""
    draws, count = len(levels), int(levels.max()) + 1
    total = np.zeros(draws)
    for label in range(2):
        present = ~np.isnan(scores[:, label])
        cells = (levels[:, present, label] + count * np.arange(draws)[:, None]).ravel()
        sums = np.bincount(cells, np.tile(scores[present, label], draws), draws * count)
        sizes = np.bincount(cells, minlength=draws * count)
        total += (sums**2 / np.maximum(sizes, 1)).reshape(draws, count).sum(axis=1)
    return total
