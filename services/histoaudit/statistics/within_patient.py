"""Checks among patients who have both labels, where nothing about a whole patient can help the model.

Check R takes the labels from each region's own truth. Check C by patient takes the task's labels.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from histoaudit.core.results import NO_REGION, REGION_SCORE_COLUMN, Check, CheckKind, Claim
from histoaudit.statistics.auroc import Flags, Scored, auroc
from histoaudit.statistics.challenges import (
    MAX_LABEL_ERROR,
    MIN_PATIENTS,
    SUSPECTED,
    UNPROVEN,
    Challenge,
    Context,
    Ruling,
    not_run,
)
from histoaudit.statistics.jackknife import Estimate
from histoaudit.statistics.skill_lost import Finding, SkillLost
from histoaudit.statistics.units import Cohort

BY_PATIENT = "patient"
MIN_RARER_REGIONS = 3
MIN_RARER_SHARE = 1 / 3
ASSUMED_LABEL_ERROR = 0.05
CHANCE_OF_ERRORS_ALONE = 0.001
MAX_MIXED_BY_ERRORS = 0.25
TELLS_PATIENTS_APART = "the model tells patients apart, not the tissue within one"
PARTLY_BETWEEN_PATIENTS = Ruling(
    "undecided",
    "partly_confounded",
    "part of the skill seems only to tell patients apart",
    "A model that reads the tissue in each region; more patients will not settle this.",
)
MAYBE_LABEL_ERRORS = Ruling(
    "undecided",
    "suspected",
    "a shortcut is suspected, but stray wrong labels would look the same",
    f"At least {MIN_PATIENTS} patients with plenty of tissue of each class.",
)
UNSETTLED: dict[Finding, Ruling] = {
    "partial": PARTLY_BETWEEN_PATIENTS,
    "suspected": SUSPECTED,
    "too_few_patients": UNPROVEN,
}


@dataclass(frozen=True)
class RegionTruth(Challenge):
    kind: ClassVar[CheckKind] = "region"
    errors_could_explain: bool  # why so many patients seem to have both classes

    def rule(self, finding: Finding, context: Context) -> Check:
        settled = {
            "pass": Ruling("pass", "localises", "the model finds the right regions"),
            "fail": MAYBE_LABEL_ERRORS
            if self.errors_could_explain
            else Ruling("fail", "does_not_localise", TELLS_PATIENTS_APART),
        }
        return self.as_check(context, settled.get(finding) or UNSETTLED[finding])


@dataclass(frozen=True)
class ByPatient(Challenge):
    kind: ClassVar[CheckKind] = "confounder"
    lost_beyond_errors: SkillLost | None  # among patients whose rarer label is too common to be a mistake

    def rule(self, finding: Finding, context: Context) -> Check:
        if finding == "pass":
            return self.as_check(context, Ruling("pass", "not_confounded", "the skill holds"))
        if finding != "fail":
            return self.as_check(context, UNSETTLED[finding])
        firm = self.lost_beyond_errors
        confirmed = firm and firm.finding(context.claim.thresholds, context.failable_checks) == "fail"
        return self.as_check(
            context, Ruling("fail", "confounded", TELLS_PATIENTS_APART) if confirmed else MAYBE_LABEL_ERRORS
        )


def by_patient(rows: Scored, reference: Estimate, label_error: float = 0.0) -> Challenge | Check:
    rarer, total = rows.rarer_label_rows, np.add(*rows.rows_by_class)
    if (count := np.count_nonzero(rarer)) < MIN_PATIENTS:
        detail = f"{count} patients have both labels; the check by patient needs {MIN_PATIENTS}."
        return not_run("confounder", BY_PATIENT, "too_few_patients", detail, required=False)
    chance = bdtrc(rarer - 1, total.astype(int), max(label_error, ASSUMED_LABEL_ERROR))
    firm = (rarer > 0) & (chance <= CHANCE_OF_ERRORS_ALONE)
    lost = _lost_among(rows, reference, rarer > 0)
    beyond_errors = None
    if firm.sum() >= MIN_PATIENTS:
        beyond_errors = lost if firm.sum() == count else _lost_among(rows, reference, firm)
    return ByPatient(BY_PATIENT, lost, "among patients who have both labels", beyond_errors)


def region_truth(subject: str, regions: Scored, has_truth: Flags) -> Challenge | Check:
    """`regions` are all of one size, labelled by their own truth where they have one and by their slide's if not."""
    tested = regions.where(has_truth)
    rarer, total = tested.rarer_label_rows, np.add(*tested.rows_by_class)
    needed = np.maximum(MIN_RARER_REGIONS, np.ceil(MIN_RARER_SHARE * total - 1e-9))
    informative = rarer >= needed
    if (count := int(informative.sum())) < MIN_PATIENTS:
        return not_run(
            "region",
            subject,
            "too_few_patients",
            f"{count} patients have enough regions of each '{subject}' class; the check needs {MIN_PATIENTS}.",
            remedy=f"At least {MIN_PATIENTS - count} more patients in whom each class has {MIN_RARER_REGIONS} regions, "
            "and a third of their regions.",
            more_patients=MIN_PATIENTS - count,
        )
    # In a large cohort, assay errors alone make ten patients look mixed, and no model can tell their regions apart.
    possible = total >= 2 * needed
    by_errors = bdtrc(needed[possible] - 1, total[possible].astype(int), MAX_LABEL_ERROR).sum()
    lost = _lost_among(tested, auroc(regions), informative)
    return RegionTruth(
        subject, lost, f"among patients whose regions differ in {subject}", by_errors > MAX_MIXED_BY_ERRORS * count
    )


def region_truth_of(claim: Claim, internal: Cohort) -> Challenge | Check:
    score = REGION_SCORE_COLUMN if REGION_SCORE_COLUMN in internal.tiles else "score"
    regions = (
        internal.tiles[internal.tiles["region"] != NO_REGION]
        .groupby(["patient", "slide", "region", "truth", "label"], as_index=False)
        .agg(score=pd.NamedAgg(score, claim.aggregate), fold=("fold", "first"))
    )
    if regions.empty:
        return not_run(
            "region",
            claim.region_truth,
            "missing_input",
            "No scored internal region has a truth.",
            remedy="The truth of scored regions.",
        )
    has_truth = (regions["truth"] >= 0).to_numpy()
    regions["label"] = np.where(has_truth, regions["truth"] == 1, regions["label"])
    return region_truth(claim.region_truth, Cohort(regions, "tile", ranked=internal.ranked).scored(), has_truth)


def _lost_among(rows: Scored, reference: Estimate, patients: Flags) -> SkillLost:
    return SkillLost.paired(reference, reference - auroc(rows.balanced(patients)))
