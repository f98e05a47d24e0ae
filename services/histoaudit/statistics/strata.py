"""Turns an attribute's values into strata."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.jackknife import Codes, Values
from histoaudit.study.text import UNKNOWN_WORDS, folded, number

MISSING = -1
MIN_PATIENTS = 10
QUANTILE_BINS = 5
MAX_NUMERIC_LEVELS = 10
ZERO_LED = re.compile(r"0\d+")


@dataclass(frozen=True)
class Strata:
    codes: Codes  # per row; MISSING where the value is
    binned: bool = False


def stratify(values: "pd.Series[str]", rows: Scored) -> Strata:
    """Values are categories, unless they are numbers with too many levels to compare within: then quintiles."""
    codes, levels = pd.factorize(values.where(values != ""), sort=True)
    numbers = [None if ZERO_LED.fullmatch(level) else number(level) for level in levels]
    if all(value is None for value in numbers) or any(
        value is None and folded(level) not in UNKNOWN_WORDS for value, level in zip(numbers, levels, strict=True)
    ):
        return Strata(codes)
    numeric = np.array([*numbers, None], float)[codes]
    known = ~np.isnan(numeric)
    codes = np.where(known, codes, MISSING)
    patients = patients_per_stratum(rows.where(known), codes[known])
    # Numbered sites or batches hold most patients in well-filled levels; ages and sizes do not.
    if (
        np.count_nonzero(patients) <= MAX_NUMERIC_LEVELS
        or patients[patients >= MIN_PATIENTS].sum() > patients.sum() / 2
    ):
        return Strata(codes)
    shares = np.arange(1, QUANTILE_BINS) / QUANTILE_BINS
    edges = np.quantile(numeric[known], shares, weights=rows.weight[known], method="inverted_cdf")
    return Strata(np.where(known, np.searchsorted(edges, numeric), MISSING), binned=True)


def crossed(parts: list[Strata]) -> Strata:
    stacked = np.column_stack([part.codes for part in parts])
    codes = np.unique(stacked, axis=0, return_inverse=True)[1].ravel()
    return Strata(np.where((stacked == MISSING).any(axis=1), MISSING, codes))


def patients_per_stratum(rows: Scored, codes: Codes) -> Values:
    pairs = pd.unique(codes * rows.cohort_patients + rows.patient)
    return np.bincount(pairs // rows.cohort_patients).astype(float)
