"""Estimates that know their value without each patient, and the intervals that follow."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtri, stdtrit

from histoaudit.core.results import Interval

ALPHA = 0.05
POWER = 0.8
ROUNDING = 1e-12

Values = NDArray[np.float64]
Codes = NDArray[np.intp]


@dataclass(frozen=True)
class Estimate:
    value: float
    without_patient: Values  # by patient number; NaN where leaving one out leaves it undefined
    patients: int  # those that contribute to it

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(
            self.value - other.value,
            self.without_patient - other.without_patient,
            min(self.patients, other.patients),
        )

    def __add__(self, other: Estimate) -> Estimate:
        return self - other.scaled(-1)

    def scaled(self, factor: float, shift: float = 0.0) -> Estimate:
        return Estimate(self.value * factor + shift, self.without_patient * factor + shift, self.patients)

    def covariance(self, other: Estimate) -> float:
        ours, theirs = (each.without_patient - each.without_patient.mean() for each in (self, other))
        return float((len(ours) - 1) * np.mean(ours * theirs))

    @property
    def variance(self) -> float:
        return self.covariance(self)

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval. NaN if there is none."""
        return self.margin_at(ALPHA / 2)

    def margin_at(self, tail: float) -> float:
        """With fewer degrees of freedom (Satterthwaite's) where a few patients make most of the variance."""
        squares = (self.without_patient - self.without_patient.mean()) ** 2
        spread = np.sum((squares - squares.mean()) ** 2)
        freedom = 2 * squares.sum() ** 2 / spread if spread > 0 else math.inf
        return t_quantile(min(self.patients, 1 + freedom), tail) * math.sqrt(self.variance)


def mean_of(draws: Sequence[Estimate]) -> Estimate:
    """Draws are averaged as metrics. The metric of their mean score would average the damage away."""
    return functools.reduce(operator.add, draws).scaled(1 / len(draws))


def t_quantile(patients: float, tail: float) -> float:
    return float(stdtrit(patients - 1, 1 - tail)) if patients > 1 else math.nan


def growth_to_detect(effect: float, standard_error: float, alpha: float) -> float:
    """How many times larger the cohort must be to show an effect of this size, four times in five."""
    return float(((ndtri(1 - alpha) + ndtri(POWER)) * standard_error / effect) ** 2) if effect else math.inf


def ratio(numerators: Values, denominators: Values, patients: int) -> Estimate:
    """A ratio of two sums, given each patient's part of each."""
    top, bottom = numerators.sum(), denominators.sum()
    return Estimate(float(top / bottom), divide(top - numerators, bottom - denominators, bottom), patients)


def divide(top: Values, bottom: Values, scale: float) -> Values:
    """NaN where `bottom` is zero but for rounding."""
    return np.asarray(np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > ROUNDING * scale))


def sums(groups: Codes, values: NDArray[Any], count: int = 0) -> Values:
    """The sum of the values in each group, for at least `count` groups."""
    return np.bincount(groups, values, count).astype(float, copy=False)


def linear_interval(estimate: Estimate) -> Interval:
    value, margin = estimate.value, estimate.margin
    return (
        Interval(value=value) if math.isnan(margin) else Interval(value=value, low=value - margin, high=value + margin)
    )


def proportion_interval(estimate: Estimate, rarer_class_patients: int, tail: float = ALPHA / 2) -> Interval:
    """On the logit scale. At exactly 0 or 1 the jackknife sees no spread, so a binomial bound stands in."""
    value = estimate.value
    margin = replace(estimate, patients=min(estimate.patients, 2 * rarer_class_patients)).margin_at(tail)
    bound = tail ** (1 / rarer_class_patients)
    if value >= 1 - ROUNDING:
        return Interval(value=1.0, low=bound, high=1.0)
    if value <= ROUNDING:
        return Interval(value=0.0, low=0.0, high=1 - bound)
    if math.isnan(margin):
        return Interval(value=value)
    low, high = expit(logit(value) + np.array([-margin, margin]) / (value * (1 - value)))
    return Interval(value=value, low=min(low, value), high=max(high, value))
