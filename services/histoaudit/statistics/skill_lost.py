"""One effect size for every challenge: the share of above-chance skill that it takes away."""

import math
from dataclasses import dataclass
from typing import Literal

from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import Interval
from histoaudit.statistics.jackknife import ALPHA, Estimate, growth_to_detect, t_quantile

Finding = Literal["fail", "pass", "suspected", "partial", "too_few_patients"]


@dataclass(frozen=True)
class SkillLost:
    """L = loss / skill. Tests use the linear contrast loss - x * skill, which behaves where the ratio does not."""

    loss: float
    skill: float
    loss_variance: float
    skill_variance: float
    covariance: float
    patients: int

    @classmethod
    def paired(cls, reference: Estimate, loss: Estimate) -> SkillLost:
        """For AUROCs of the same patients."""
        return cls(
            loss.value,
            reference.value - 0.5,
            loss.variance,
            reference.variance,
            loss.covariance(reference),
            loss.patients,
        )

    @classmethod
    def between_cohorts(cls, reference: Estimate, challenged: Estimate) -> SkillLost:
        return cls(
            reference.value - challenged.value,
            reference.value - 0.5,
            reference.variance + challenged.variance,
            reference.variance,
            reference.variance,
            min(reference.patients, challenged.patients),
        )

    @property
    def share(self) -> float:
        return self.loss / self.skill

    def is_above(self, share: float, alpha: float) -> bool:
        return self.loss - share * self.skill > self._margin(share, alpha)

    def is_below(self, share: float, alpha: float) -> bool:
        return share * self.skill - self.loss > self._margin(share, alpha)

    def finding(self, thresholds: Thresholds, failable_checks: int) -> Finding:
        """Failing and passing each need a null rejected, so a small cohort gives neither."""
        low, high = thresholds.pass_skill_lost, thresholds.fail_skill_lost
        if self.share >= high:
            return "fail" if self.is_above(low, ALPHA / failable_checks) else "suspected"
        if self.share <= low:
            return "pass" if self.is_below(high, ALPHA) else "too_few_patients"
        return "partial"

    def interval(self) -> Interval:
        """Fieller's: every share that the contrast does not reject. Unbounded when the skill is unsure."""
        t_squared = t_quantile(self.patients, ALPHA / 2) ** 2
        a = self.skill**2 - t_squared * self.skill_variance
        b = self.loss * self.skill - t_squared * self.covariance
        c = self.loss**2 - t_squared * self.loss_variance
        if not a > 0 or math.isnan(b + c):
            return Interval(value=self.share)
        root = math.sqrt(max(b * b - a * c, 0))
        return Interval(value=self.share, low=min((b - root) / a, self.share), high=max((b + root) / a, self.share))

    def growth_to_reject(self, share: float, alpha: float) -> float:
        return growth_to_detect(self.loss - share * self.skill, self._error(share), alpha)

    def growth_to_resolve(self, width: float) -> float:
        """How many times larger the cohort must be for the interval to be no wider than `width`."""
        return (2 * self._margin(self.share, ALPHA / 2) / (width * self.skill)) ** 2

    def _margin(self, share: float, alpha: float) -> float:
        return t_quantile(self.patients, alpha) * self._error(share)

    def _error(self, share: float) -> float:
        variance = self.loss_variance - 2 * share * self.covariance + share**2 * self.skill_variance
        return math.sqrt(max(variance, 0))  # NaN stays NaN, and rejects nothing
