"""Which checks a cohort can run, and how often each would decide: the real audit, on simulated scores."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logit, ndtri

from histoaudit.core.preflight import CheckPower
from histoaudit.core.results import ATTRIBUTE_COLUMN, INTERNAL, NUISANCE_ARMS, Audit, Claim, Verdict, masking_arms
from histoaudit.statistics.audit import audit
from histoaudit.statistics.evidence import SCORE_COLUMNS, Evidence
from histoaudit.statistics.feature import MIN_CONTROL_DRAWS
from histoaudit.statistics.strata import stratify
from histoaudit.statistics.units import as_scored, varies_within

HONEST_AUROC, EXCELLENT_AUROC = 0.85, 0.995
SHORTCUT_STRENGTH = 2.0  # in units of the noise, for each standard deviation of the attribute's log-odds of the label
SIGNAL_KEPT_WHEN_MASKED = 0.5
EDIT_NOISE = 0.2  # in units of the noise
PATIENTS_SHARE_OF_NOISE = {True: 0.3, False: 0.9}  # by whether the label varies within patients
SIMULATIONS = (4, 40)
ROWS_SIMULATED = 60_000  # large cohorts take longer, and their checks are surer
EXCELLENT_TRIES = 3


@dataclass(frozen=True)
class Power:
    checks: list[CheckPower]
    simulations: int
    best_verdict: Verdict
    honest_trustworthy: float
    missing: list[str]


def power_of(
    claim: Claim, units: pd.DataFrame, has_masks: bool, from_feature_files: bool, trained_on_patients: int | None
) -> Power:
    cohort = _Simulation(claim, units, has_masks, from_feature_files, trained_on_patients)
    count = int(np.clip(ROWS_SIMULATED // len(units), *SIMULATIONS))
    honest = list(cohort.audits(cohort.honest(HONEST_AUROC), count))
    candidates = [*cohort.audits(cohort.honest(EXCELLENT_AUROC), EXCELLENT_TRIES), *honest]
    best = min(candidates, key=lambda each: (each.verdict != "trustworthy", len(each.missing)))
    checks = []
    for check in best.checks:
        key = check.kind, check.subject
        if check.kind == "nuisance" and not from_feature_files:  # pixels are not simulated
            continue
        if check.outcome == "not_run":
            checks.append(CheckPower(kind=check.kind, subject=check.subject, cannot_run=check.detail))
            continue
        shortcut = cohort.shortcut_for(*key)
        checks.append(
            CheckPower(
                kind=check.kind,
                subject=check.subject,
                honest_passes=_shares(honest, "pass")[key],
                shortcut_fails=None if shortcut is None else _shares(list(cohort.audits(shortcut, count)), "fail")[key],
            )
        )
    trustworthy = float(np.mean([each.verdict == "trustworthy" for each in honest]))
    return Power(checks, count, best.verdict, trustworthy, best.missing)


def _shares(audits: list[Audit], outcome: str) -> dict[tuple[str, str], float]:
    counts: dict[tuple[str, str], int] = defaultdict(int)
    for check in (check for each in audits for check in each.checks):
        counts[check.kind, check.subject] += check.outcome == outcome
    return defaultdict(float, {key: count / len(audits) for key, count in counts.items()})


class _Simulation:
    def __init__(
        self,
        claim: Claim,
        units: pd.DataFrame,
        has_masks: bool,
        from_feature_files: bool,
        trained_on_patients: int | None,
    ) -> None:
        self._from_feature_files, self._trained_on_patients = from_feature_files, trained_on_patients
        columns = [*SCORE_COLUMNS, "region", "truth", *(ATTRIBUTE_COLUMN + name for name in claim.attributes)]
        self._rows = units.assign(fold=0, score=0.0)[columns].reset_index(drop=True)
        self._claim, self._has_masks, self._rng = claim, has_masks, np.random.default_rng(claim.seed)
        self._patients = pd.factorize(self._rows["patient"])[0]
        self._internal = (self._rows["cohort"] == INTERNAL).to_numpy()
        self._shared_noise = PATIENTS_SHARE_OF_NOISE[varies_within(self._rows, "patient")]

    def honest(self, auroc: float) -> np.ndarray:
        """It reads each row's own class, which in a region of truth is that truth."""
        truth = self._rows["truth"]
        return np.asarray(math.sqrt(2) * ndtri(auroc) * np.where(truth >= 0, truth, self._rows["label"]))

    def shortcut_for(self, kind: str, subject: str) -> np.ndarray | None:
        """The pure shortcut that this check is there to catch."""
        rows, strength = self._rows, math.sqrt(2) * ndtri(HONEST_AUROC)
        if kind == "transfer":
            return np.asarray(self.honest(HONEST_AUROC) * self._internal)
        if kind == "region":
            return np.asarray(strength * rows["label"])
        if kind != "confounder" or subject not in self._claim.attributes:
            return None
        strata = stratify(rows[ATTRIBUTE_COLUMN + subject], as_scored(rows)).codes
        labels = rows["label"].groupby(strata)
        odds = logit(((labels.transform("sum") + 0.5) / (labels.transform("size") + 1)).to_numpy())
        return np.asarray(SHORTCUT_STRENGTH * (odds - odds.mean()) / (odds[self._internal].std() or 1))

    def audits(self, signal: np.ndarray, count: int) -> Iterator[Audit]:
        for _ in range(count):
            noise = self._noise()
            scores = self._rows.assign(score=signal + noise)
            masked, *controls = masking_arms(MIN_CONTROL_DRAWS if self._has_masks else 0)
            # An edit disturbs every score a little, and masking takes half of the signal besides.
            edited = dict.fromkeys((*NUISANCE_ARMS, *controls), signal + noise + EDIT_NOISE * self._noise())
            edited[masked] = SIGNAL_KEPT_WHEN_MASKED * signal + noise + EDIT_NOISE * self._noise()
            edits = scores[list(SCORE_COLUMNS)].assign(**edited)[self._internal]
            yield audit(
                self._claim,
                Evidence(
                    scores,
                    edits,
                    trained_on_patients=self._trained_on_patients,
                    from_feature_files=self._from_feature_files,
                ),
            )

    def _noise(self) -> np.ndarray:
        shared, own = (self._rng.standard_normal(len(self._rows)) for _ in range(2))
        return np.asarray(
            math.sqrt(self._shared_noise) * shared[self._patients] + math.sqrt(1 - self._shared_noise) * own
        )
