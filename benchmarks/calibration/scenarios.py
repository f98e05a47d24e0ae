"""Simulated cohorts whose truth is known. Each scenario draws one cohort and runs the product's own checks on it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from scipy.special import logit, ndtri

from histoaudit.core.results import Check, Claim
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import MIN_PATIENTS, Challenge, Context, decided
from histoaudit.statistics.confounder import confounder
from histoaudit.statistics.feature import feature_of
from histoaudit.statistics.fold_offsets import FoldOffsets, fold_offsets
from histoaudit.statistics.jackknife import ALPHA, proportion_interval
from histoaudit.statistics.nuisance import nuisance
from histoaudit.statistics.skill import skill
from histoaudit.statistics.strata import Strata
from histoaudit.statistics.transfer import transfer
from histoaudit.statistics.units import Cohort
from histoaudit.statistics.within_patient import by_patient, region_truth

CLAIM = Claim(task="simulated", model="simulated", positive="1", negative="0", relies_on="nuclei")
LINK, STRONG_LINK, WEAK_LINK = (0.2, 0.35, 0.65, 0.8), (0.1, 0.2, 0.8, 0.9), (0.35, 0.45, 0.55, 0.65)
PATIENT_VARIANCE_SHARE = 0.3
NO_OFFSETS = FoldOffsets()

Events = dict[str, bool]


def shift_for(area: float) -> float:
    """How far apart two unit Gaussians lie when their AUROC is `area`."""
    return float(np.sqrt(2) * ndtri(area))


def rows_of(score: np.ndarray, label: np.ndarray, patient: np.ndarray | None = None) -> Scored:
    patient = np.arange(len(score)) if patient is None else patient
    return Scored(score, label, 1 / np.bincount(patient)[patient], patient, patient.max() + 1)


def clustered_noise(patient: np.ndarray, rng: Generator) -> np.ndarray:
    shared = np.sqrt(PATIENT_VARIANCE_SHARE) * rng.standard_normal(patient.max() + 1)[patient]
    return shared + np.sqrt(1 - PATIENT_VARIANCE_SHARE) * rng.standard_normal(len(patient))


def skill_outcome(rows: Scored, estimate=None) -> str:
    if rows.rarer_class_patients < MIN_PATIENTS:
        return "not_run"
    return skill(estimate or auroc(rows), rows.rarer_class_patients, CLAIM.thresholds).outcome


def judged(
    rows: Scored, prepared: Challenge | Check, claim: Claim = CLAIM, offsets: FoldOffsets = NO_OFFSETS
) -> Events:
    """As in an audit, a check counts only where skill is shown."""
    outcome = skill_outcome(rows)
    alone = offsets.doubted(decided(prepared, Context(claim, outcome == "pass", failable_checks=1)))
    fails = alone.outcome == "fail"
    return {
        "not predictive": outcome == "fail" and not offsets.may_hide_skill,
        "pass": alone.outcome == "pass",
        "deceptive": fails,
        "deceptive of 4": fails and decided(prepared, Context(claim, True, failable_checks=4)).outcome == "fail",
    }


@dataclass(frozen=True)
class Confounded:
    """score = biology x label + shortcut x the stratum's standardised log-odds of the label + noise."""

    biology: float = 0.0
    shortcut: float = 0.0
    prevalences: tuple[float, ...] = LINK
    severity_spread: float = 0.0
    balanced: bool = False
    wrong_attributes: float = 0.0
    wrong_labels: float = 0.0
    declared_label_error: float = 0.0

    def draw(self, patients: int, rng: Generator) -> tuple[Scored, np.ndarray]:
        prevalence = np.array(self.prevalences)
        stratum = rng.integers(len(prevalence), size=patients)
        odds = (logit(prevalence) / logit(prevalence).std())[stratum]
        label = rng.random(patients) < (0.5 if self.balanced else prevalence[stratum])
        score = (
            (self.biology + self.severity_spread * odds) * label + self.shortcut * odds + rng.standard_normal(patients)
        )
        other = (stratum + rng.integers(1, len(prevalence), patients)) % len(prevalence)
        recorded = np.where(rng.random(patients) < self.wrong_attributes, other, stratum)
        return rows_of(score, label ^ (rng.random(patients) < self.wrong_labels)), recorded

    def __call__(self, patients: int, rng: Generator) -> Events:
        rows, strata = self.draw(patients, rng)
        prepared = confounder("site", rows, Strata(strata))
        events = judged(rows, prepared, CLAIM.model_copy(update={"label_error": self.declared_label_error}))
        if self == HONEST:
            events["leak"] = isinstance(prepared, Challenge) and prepared.leak(Context(CLAIM, True, 1)).p <= ALPHA
        return events | {
            "regression": _attribute_matters(rows.score, strata, np.ones((patients, 1))),
            "conditional": _attribute_matters(rows.score, strata, np.c_[np.ones(patients), rows.label]),
        }

    def truth(self) -> str:
        rows, strata = self.draw(400_000, np.random.default_rng(0))
        whole, within = auroc(rows).value, auroc(rows, strata).value
        return f"{whole:.2f} to {within:.2f}"


HONEST = Confounded(biology=shift_for(0.75))


def _attribute_matters(score: np.ndarray, strata: np.ndarray, baseline: np.ndarray) -> bool:
    """The F test of a linear model of the score, with the attribute against without it."""
    residuals, ranks = [], []
    for design in (baseline, np.c_[baseline, np.eye(strata.max() + 1)[strata]]):
        coefficients, _, rank, _ = np.linalg.lstsq(design, score)
        residuals.append(np.sum((score - design @ coefficients) ** 2))
        ranks.append(rank)
    extra, left = ranks[1] - ranks[0], len(score) - ranks[1]
    return bool(stats.f.sf((residuals[0] - residuals[1]) / extra / (residuals[1] / left), extra, left) <= ALPHA)


@dataclass(frozen=True)
class Folded:
    """Raw scores, pooled over fold models that each add an offset. A fold is a site, or ten patients."""

    model: Confounded
    by_site: bool
    offset_sd: float

    def __call__(self, patients: int, rng: Generator) -> Events:
        rows, strata = self.model.draw(patients, rng)
        folds = strata if self.by_site else np.argsort(np.argsort(rows.label, kind="stable")) % (patients // 10)
        score = rows.score + rng.normal(0, self.offset_sd, folds.max() + 1)[folds]
        rows = rows_of(score, rows.label)
        offsets = fold_offsets(Cohort(pd.DataFrame({"fold": folds}), "tile"), rows, auroc(rows).value, CLAIM.thresholds)
        return judged(rows, confounder("site", rows, Strata(strata)), offsets=offsets)


@dataclass(frozen=True)
class Transferred:
    internal: float
    external: float

    def __call__(self, patients: int, rng: Generator) -> Events:
        labels = rng.random((2, patients)) < 0.5
        inside, outside = (
            rows_of(shift_for(area) * label + rng.standard_normal(patients), label)
            for area, label in zip((self.internal, self.external), labels, strict=True)
        )
        return judged(inside, transfer("external", auroc(inside), outside))


@dataclass(frozen=True)
class Regional:
    """Eleven regions a patient. In a mixed patient, four or five differ from the rest."""

    reads_region: float = 0.0
    reads_patient: float = 0.0
    mixed_patients: float = 0.25
    wrong_regions: float = 0.0
    is_region_truth: bool = True  # or else the task's own labels, checked by patient

    def __call__(self, patients: int, rng: Generator) -> Events:
        patient, place = np.divmod(np.arange(11 * patients), 11)
        overall = (rng.random(patients) < 0.5)[patient]
        differing = rng.integers(4, 6, patients) * (rng.random(patients) < self.mixed_patients)
        truth = overall ^ (place < differing[patient])
        score = self.reads_region * truth + self.reads_patient * overall + clustered_noise(patient, rng)
        rows = rows_of(score, truth ^ (rng.random(len(truth)) < self.wrong_regions), patient)
        if self.is_region_truth:
            return judged(rows, region_truth("truth", rows, np.ones(len(truth), bool)))
        return judged(rows, by_patient(rows, auroc(rows)))


@dataclass(frozen=True)
class Masked:
    """The mask takes away what the model reads in nuclei, and a control a fifth of that. Every edit adds noise."""

    in_nuclei: float
    elsewhere: float
    edit_noise: float = 0.5
    mask_noise: float | None = None  # where filling in the nuclei themselves upsets the model more than a control

    def __call__(self, patients: int, rng: Generator) -> Events:
        label, noise = rng.random(patients) < 0.5, rng.standard_normal(patients)

        def edited(kept: float, harm: float) -> np.ndarray:
            return (kept * self.in_nuclei + self.elsewhere) * label + noise + harm * rng.standard_normal(patients)

        scores = {"score": edited(1, 0), **{f"control_{draw}": edited(0.8, self.edit_noise) for draw in range(5)}}
        scores["masked"] = edited(0, self.mask_noise or self.edit_noise)
        edits = Cohort(pd.DataFrame({"patient": np.arange(patients), "label": label, **scores}), "tile")
        check = feature_of(edits, Context(CLAIM, skill_outcome(edits.raw()) == "pass", failable_checks=1))
        return {
            "pass": check.outcome == "pass",
            "deceptive": check.outcome == "fail",
            "deceptive of 4": check.outcome == "fail",
        }


@dataclass(frozen=True)
class Restained:
    """The stain agrees with the label in 82.5% of patients. Removal gives each a stain that agrees in half."""

    biology: float
    reads_stain: float
    edit_noise: float = 0.5

    def __call__(self, patients: int, rng: Generator) -> Events:
        label, noise = rng.random(patients) < 0.5, rng.standard_normal(patients)

        def stained(agreement: float, harm: float) -> Scored:
            stain = label == (rng.random(patients) < agreement)
            return rows_of(
                self.biology * label + self.reads_stain * stain + noise + harm * rng.standard_normal(patients), label
            )

        unedited, sham, removed = stained(0.825, 0), stained(0.825, self.edit_noise), stained(0.5, self.edit_noise)
        return judged(unedited, nuisance("stain", auroc(unedited), auroc(sham), auroc(removed), declared=True))


@dataclass(frozen=True)
class Clustered:
    """Does the interval hold the true AUROC, when a patient's tiles are alike and their numbers differ?"""

    area: float
    mean_tiles: int
    label_varies: bool = False

    def __call__(self, patients: int, rng: Generator) -> Events:
        counts = np.ceil(rng.gamma(3, self.mean_tiles / 3, patients)).astype(int) if self.mean_tiles > 1 else 1
        patient = np.repeat(np.arange(patients), counts)
        label = (
            rng.random(len(patient)) < rng.uniform(0.2, 0.8, patients)[patient]
            if self.label_varies
            else patient % 2 == 0
        )
        rows = rows_of(shift_for(self.area) * label + clustered_noise(patient, rng), label, patient)
        interval = proportion_interval(auroc(rows), rows.rarer_class_patients)
        return {"covered": interval.low <= self.area <= interval.high}
