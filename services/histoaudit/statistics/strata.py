"""Turns an attribute's values into strata."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.challenges import MIN_PATIENTS
from histoaudit.statistics.jackknife import Codes, Values, sums
from histoaudit.study.text import is_unknown, number

MISSING = -1
QUANTILE_BINS = 5
MAX_NUMERIC_LEVELS = 10
MIN_PATIENTS_PER_CODE = 3
BOUND_SIGNS = "<>=≤≥ "  # ages are often given as >89
ZERO_LED = re.compile(r"0\d+")


@dataclass(frozen=True)
class Strata:
    codes: Codes  # per row; MISSING where the value is
    names: Sequence[str] = ()  # by code
    binned: bool = False
    exact: Strata | None = None  # for binned numbers that might instead be codes, such as batch numbers


def stratify(values: pd.Series, rows: Scored, bins: int = QUANTILE_BINS) -> Strata:
    """Values are categories, unless they are numbers with too many levels to compare within: then quantiles."""
    codes, distinct = pd.factorize(values.where(values != ""), sort=True)
    levels = [str(level) for level in distinct]
    numbers = [
        None if ZERO_LED.fullmatch(level) else number(level.strip(BOUND_SIGNS).removesuffix("+")) for level in levels
    ]
    words = [level for level, value in zip(levels, numbers, strict=True) if value is None]
    if len(words) == len(levels) or not all(map(is_unknown, words)):
        return Strata(codes, levels)
    numeric = np.array([*numbers, None], float)[codes]
    known = ~np.isnan(numeric)
    exact = Strata(np.where(known, codes, MISSING), levels)
    patients = patients_per_stratum(rows.where(known), codes[known])
    used, filled = np.count_nonzero(patients), patients[patients >= MIN_PATIENTS]
    # Numbered sites hold most patients in well-filled levels; ages and sizes do not.
    if used <= MAX_NUMERIC_LEVELS or (len(filled) > 1 and filled.sum() > patients.sum() / 2):
        return exact
    binned = np.full(len(codes), MISSING)
    binned[known], names = _quantile_bins(numeric[known], rows.weight[known], bins)
    return Strata(binned, names, True, exact if patients.sum() >= MIN_PATIENTS_PER_CODE * used else None)


def _quantile_bins(values: Values, weights: Values, bins: int) -> tuple[Codes, list[str]]:
    """A value that fills a bin by itself, such as a common zero, gets a bin of its own."""
    levels, level_of = np.unique(values, return_inverse=True)
    shares = sums(level_of, weights) / weights.sum()
    quantile = np.floor((np.cumsum(shares) - shares / 2) * bins + 1e-9)
    heavy = shares >= 1 / bins
    starts = np.r_[True, (np.diff(quantile) != 0) | heavy[1:] | heavy[:-1]]
    lows, highs = levels[starts], levels[np.r_[starts[1:], True]]
    names = [f"{low:g}" if low == high else f"{low:g} to {high:g}" for low, high in zip(lows, highs, strict=True)]
    return (np.cumsum(starts) - 1)[level_of], names


def crossed(parts: list[Strata]) -> Strata:
    codes = np.zeros(len(parts[0].codes), np.intp)
    for part in parts:
        codes = pd.factorize(codes * (part.codes.max() + 2) + part.codes, sort=True)[0]
    return Strata(np.where(np.any([part.codes == MISSING for part in parts], axis=0), MISSING, codes))


def patients_per_stratum(rows: Scored, codes: Codes) -> Values:
    pairs = pd.unique(codes * rows.cohort_patients + rows.patient)
    return np.bincount(pairs // rows.cohort_patients).astype(float)
