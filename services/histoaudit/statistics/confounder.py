"""Check C: does the skill hold among patients who share an attribute?"""

from dataclasses import dataclass, replace

import numpy as np

from histoaudit.core.results import Check
from histoaudit.statistics.auroc import Scored, auroc, effective_patients
from histoaudit.statistics.challenges import (
    MAX_MISSING_SHARE,
    NO_SKILL,
    SUSPECTED,
    UNPROVEN,
    Challenge,
    Context,
    Ruling,
    not_run,
)
from histoaudit.statistics.jackknife import ALPHA, Codes, Estimate
from histoaudit.statistics.leak import Leak, leak_test
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.strata import MIN_PATIENTS, MISSING, Strata, patients_per_stratum

MIN_EFFECTIVE_PATIENTS = 20
VETO_VARIANCE_SHARE = 0.10
BY_PATIENT = "patient"


@dataclass(frozen=True)
class Confounder(Challenge):
    rows: Scored
    strata: Codes | None  # None for the check by patient, which has no leak test

    def decide(self, context: Context) -> Check:
        if not self.has_skill(context):
            return self.as_check(context, NO_SKILL)
        if self.strata is None:
            return self.as_check(context, self._ruling(context, None))
        leak = leak_test(self.rows, self.strata, context.claim.seed, ALPHA / context.failable_checks)
        return self.as_check(
            context, self._ruling(context, leak), leak_p=leak.p, leak_variance_share=leak.variance_share
        )

    def _ruling(self, context: Context, leak: Leak | None) -> Ruling:
        match self.lost.finding(context.claim.thresholds, context.failable_checks):
            case "fail" if leak is None:
                return "fail", "confounded", "the model tells patients apart, not the tissue within one"
            case "fail" if leak and leak.p <= ALPHA / context.failable_checks:
                return "fail", "confounded", f"the model adds little beyond {self.subject}"
            case "fail" | "suspected":
                return SUSPECTED
            case "pass" if leak and leak.p <= ALPHA and leak.variance_share >= VETO_VARIANCE_SHARE:
                share = f"{leak.variance_share:.0%} of how scores vary within a class"
                meaning = f"the skill holds, but {self.subject} explains {share}"
                return "undecided", "reads_attribute", meaning
            case "pass":
                return "pass", "not_confounded", "the skill holds"
            case "partial":
                return "undecided", "partly_confounded", f"part of the skill comes from {self.subject}"
            case _:
                return UNPROVEN


def confounder(subject: str, rows: Scored, strata: Strata) -> Challenge | Check:
    known = strata.codes != MISSING
    missing_share = rows.weight[~known].sum() / rows.weight.sum()
    if missing_share > MAX_MISSING_SHARE + 1e-9:
        detail = (
            f"'{subject}' is missing for {missing_share:.0%} of patients; the check allows {MAX_MISSING_SHARE:.0%}."
        )
        return not_run("confounder", subject, "missing_input", detail)
    rows, codes = rows.where(known), strata.codes[known]
    sizes = patients_per_stratum(rows, codes)
    effective = effective_patients(rows, codes)
    # Small levels, such as batches, only count as constant if they hold a minority and leave pairs to compare.
    mostly_one_level = sizes.max() > rows.patients / 2 and (
        len(sizes[sizes > 0]) == 1 or effective >= MIN_EFFECTIVE_PATIENTS
    )
    if np.count_nonzero(sizes >= MIN_PATIENTS) < 2 and mostly_one_level:
        detail = f"'{subject}' is constant here: it has no two levels of {MIN_PATIENTS} patients."
        return not_run("confounder", subject, "constant_here", detail, required=False)
    if effective < MIN_EFFECTIVE_PATIENTS - 1e-9:
        detail = (
            f"'{subject}' cannot be separated from the label: patients who share it but differ in label are worth "
            f"{effective:.0f} patients, and the check needs {MIN_EFFECTIVE_PATIENTS}."
        )
        return not_run("confounder", subject, "cannot_be_separated", detail)
    reference = auroc(rows)
    lost = SkillLost.paired(reference, reference - auroc(rows, codes))
    setting = f"among patients with the same {'quintile of ' if strata.binned else ''}{subject}"
    return Confounder("confounder", subject, lost, setting, rows, codes)


def by_patient(rows: Scored, reference: Estimate) -> Challenge | Check:
    """Patients with both labels, each label weighing half: nothing about a whole patient can help here."""
    positive, negative = (
        rows.by_patient(rows.weight * is_class)[rows.patient] for is_class in (rows.label, ~rows.label)
    )
    balanced = replace(rows, weight=rows.weight / np.where(rows.label, positive, negative) / 2)
    both = balanced.where((positive > 0) & (negative > 0))
    if both.patients < MIN_PATIENTS:
        detail = f"{both.patients} patients have both labels; the check by patient needs {MIN_PATIENTS}."
        return not_run("confounder", BY_PATIENT, "too_few_patients", detail, required=False)
    lost = SkillLost.paired(reference, reference - auroc(both))
    return Confounder("confounder", BY_PATIENT, lost, "among patients who have both labels", both, None)
