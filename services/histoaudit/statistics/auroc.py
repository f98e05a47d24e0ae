"""Weighted and stratified AUROC, with the exact leave-one-patient-out values in O(n log n)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histoaudit.core.calls import current_call
from histoaudit.statistics.jackknife import ROUNDING, Codes, Estimate, Values, divide, sums

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Scored:
    """Scored rows: one per patient, or one per tile with weights."""

    score: Values
    label: Flags
    weight: Values
    patient: Codes
    cohort_patients: int  # patient numbers run below this, also in a subset

    def where(self, keep: Flags | Codes) -> Scored:
        if keep.dtype == bool and keep.all():
            return self
        return Scored(self.score[keep], self.label[keep], self.weight[keep], self.patient[keep], self.cohort_patients)

    def by_patient(self, values: Values | Flags) -> Values:
        return sums(self.patient, values, self.cohort_patients)

    def balanced(self, patients: Flags) -> Scored:
        """The rows of these patients, who must have both labels, with each label weighing half."""
        rows = self.where(patients[self.patient])
        cells = 2 * rows.patient + rows.label
        return replace(rows, weight=rows.weight / sums(cells, rows.weight)[cells] / 2)

    @cached_property
    def by_score(self) -> Codes:
        return np.argsort(self.score)

    @cached_property
    def rows_by_class(self) -> tuple[Values, Values]:
        """Each patient's number of positive rows, and of negative ones."""
        return self.by_patient(self.label), self.by_patient(~self.label)

    @property
    def rarer_label_rows(self) -> Values:
        """Each patient's number of rows of their rarer label: 0 unless they have both."""
        return np.minimum(*self.rows_by_class)

    @property
    def patients(self) -> int:
        return int(np.count_nonzero(np.add(*self.rows_by_class)))

    @property
    def rarer_class_patients(self) -> int:
        return int(min(map(np.count_nonzero, self.rows_by_class)))


class Ordering:
    """Rows sorted by group and then by score, with their ties."""

    def __init__(self, rows: Scored, groups: Codes) -> None:
        narrow = groups[rows.by_score].astype(np.min_scalar_type(groups.max()))  # numpy sorts 16 bits by radix
        self._order = rows.by_score[np.argsort(narrow, kind="stable")]
        new_group = np.r_[True, np.diff(groups[self._order]) != 0]
        self._tie_starts = np.flatnonzero(new_group | np.r_[True, np.diff(rows.score[self._order]) != 0])
        self._first_in_group = new_group[self._tie_starts]

    def weight_below(self, weight: Values) -> Values:
        """For each row, the weight of its group's rows with a lower score, plus half of those with the same."""
        tied = np.add.reduceat(weight[self._order], self._tie_starts)
        before = np.cumsum(tied) - tied
        before -= np.maximum.accumulate(np.where(self._first_in_group, before, 0))
        below = np.empty(len(weight))
        below[self._order] = np.repeat(before + tied / 2, np.diff(self._tie_starts, append=len(weight)))
        return below


def auroc(rows: Scored, strata: Codes | None = None) -> Estimate:
    """Over pairs from the same stratum; strata are weighted by n1 * n0 / n. Ties count half."""
    current_call().raise_if_ended()  # every check comes through here, so a cancelled audit stops
    strata = np.zeros(len(rows.score), np.intp) if strata is None else strata
    cells, cell_keys = pd.factorize(strata * rows.cohort_patients + rows.patient)
    cell_stratum, cell_patient = np.divmod(cell_keys, rows.cohort_patients)
    cell_positive, cell_negative = (sums(cells, rows.weight * is_class) for is_class in (rows.label, ~rows.label))
    cell_wins = sums(cells, winning_pairs(rows, strata))
    total_wins = sums(cell_stratum, cell_wins) / 2
    if (cell_positive * cell_negative).any():
        # A pair of one patient's own rows is in both of its rows' sums, but leaves only once.
        cell_wins -= sums(cells, winning_pairs(rows, cells)) / 2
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


def winning_pairs(rows: Scored, groups: Codes) -> Values:
    """For each row, the weight of the rightly ordered pairs in its group that it belongs to."""
    ordering = Ordering(rows, groups)
    positive, negative = rows.weight * rows.label, rows.weight * ~rows.label
    wins = positive * ordering.weight_below(negative)
    wins += negative * (sums(groups, positive)[groups] - ordering.weight_below(positive))
    return wins


def _stratum_terms(wins: Values, positive: Values, negative: Values, scale: Values) -> tuple[Values, Values]:
    has_pairs = np.minimum(positive, negative) > ROUNDING * scale
    size = np.where(has_pairs, positive + negative, np.inf)
    return wins / size, positive * negative / size
