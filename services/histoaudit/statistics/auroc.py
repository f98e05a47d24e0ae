"""Weighted and stratified AUROC, with the exact leave-one-patient-out values in O(n log n)."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histoaudit.statistics.jackknife import ROUNDING, Codes, Estimate, Values, divide, sums


@dataclass(frozen=True)
class Scored:
    """Scored rows: one per patient, or one per tile with weights."""

    score: Values
    label: NDArray[np.bool_]
    weight: Values
    patient: Codes
    cohort_patients: int  # patient numbers run below this, also in a subset

    def where(self, keep: NDArray[np.bool_]) -> "Scored":
        return replace(
            self,
            score=self.score[keep],
            label=self.label[keep],
            weight=self.weight[keep],
            patient=self.patient[keep],
        )

    def by_patient(self, values: Values) -> Values:
        return sums(self.patient, values, self.cohort_patients)

    @property
    def patients(self) -> int:
        return int(np.count_nonzero(np.bincount(self.patient)))

    @property
    def rarer_class_patients(self) -> int:
        return min(self.where(self.label).patients, self.where(~self.label).patients)


def auroc(rows: Scored, strata: Codes | None = None) -> Estimate:
    """Over pairs from the same stratum; strata are weighted by n1 * n0 / n. Ties count half."""
    strata = np.zeros(len(rows.score), np.intp) if strata is None else pd.factorize(strata)[0]
    cells, cell_keys = pd.factorize(strata * rows.cohort_patients + rows.patient)
    cell_stratum, cell_patient = np.divmod(cell_keys, rows.cohort_patients)
    by_score = np.argsort(rows.score)
    wins = _winning_pairs(rows, strata, by_score)
    # A pair of one patient's own rows is in both of its rows' sums, but leaves only once.
    cell_wins = sums(cells, wins - _winning_pairs(rows, cells, by_score) / 2)
    cell_positive, cell_negative = (sums(cells, rows.weight * is_class) for is_class in (rows.label, ~rows.label))
    total_wins = sums(strata, wins) / 2
    positive, negative = sums(cell_stratum, cell_positive), sums(cell_stratum, cell_negative)
    top, bottom = _stratum_terms(total_wins, positive, negative, positive + negative)
    top_without, bottom_without = _stratum_terms(
        total_wins[cell_stratum] - cell_wins,
        positive[cell_stratum] - cell_positive,
        negative[cell_stratum] - cell_negative,
        (positive + negative)[cell_stratum],
    )

    def without_patient(whole: Values, changed: Values) -> Values:
        return np.asarray(whole.sum() + sums(cell_patient, changed - whole[cell_stratum], rows.cohort_patients))

    value = float(top.sum() / bottom.sum()) if bottom.sum() > 0 else np.nan
    left_out = divide(without_patient(top, top_without), without_patient(bottom, bottom_without), bottom.sum())
    return Estimate(value, left_out, rows.patients)


def effective_patients(rows: Scored, strata: Codes) -> float:
    """The size of a balanced cohort with as many same-stratum pairs. Each patient's weights must sum to 1."""
    positive, negative = (sums(strata, rows.weight * is_class) for is_class in (rows.label, ~rows.label))
    return float(4 * _stratum_terms(positive, positive, negative, positive + negative)[1].sum())


def weight_below(score: Values, weight: Values, groups: Codes, by_score: Codes) -> Values:
    """For each row, the weight of its group's rows with a lower score, plus half of those with the same."""
    order = by_score[np.argsort(groups[by_score], kind="stable")]
    new_group = np.r_[True, np.diff(groups[order]) != 0]
    new_tie = new_group | np.r_[True, np.diff(score[order]) != 0]
    before = np.r_[0.0, np.cumsum(weight[order])]
    at_ties = before[np.r_[np.flatnonzero(new_tie), len(order)]]
    middles = (at_ties[:-1] + at_ties[1:]) / 2
    below = np.empty(len(order))
    below[order] = middles[np.cumsum(new_tie) - 1] - before[np.flatnonzero(new_group)][np.cumsum(new_group) - 1]
    return below


def _winning_pairs(rows: Scored, groups: Codes, by_score: Codes) -> Values:
    """For each row, the weight of the rightly ordered pairs in its group that it belongs to."""
    positive, negative = rows.weight * rows.label, rows.weight * ~rows.label
    negatives_below = weight_below(rows.score, negative, groups, by_score)
    positives_above = sums(groups, positive)[groups] - weight_below(rows.score, positive, groups, by_score)
    return np.asarray(positive * negatives_below + negative * positives_above)


def _stratum_terms(wins: Values, positive: Values, negative: Values, scale: Values) -> tuple[Values, Values]:
    has_pairs = np.minimum(positive, negative) > ROUNDING * scale
    size = np.where(has_pairs, positive + negative, np.inf)
    return wins / size, positive * negative / size
