"""Check C: does the skill hold among patients who share an attribute?"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from histoaudit.core.results import Check, CheckKind
from histoaudit.statistics.auroc import Scored, auroc, effective_patients
from histoaudit.statistics.challenges import (
    MAX_MISSING_SHARE,
    MIN_PATIENTS,
    SUSPECTED,
    UNPROVEN,
    Challenge,
    Context,
    Ruling,
    not_run,
    shortfall,
)
from histoaudit.statistics.jackknife import ALPHA, Codes, Estimate
from histoaudit.statistics.leak import Leak, leak_test
from histoaudit.statistics.skill_lost import Finding, SkillLost
from histoaudit.statistics.strata import MISSING, Strata, patients_per_stratum

MIN_EFFECTIVE_PATIENTS = 20
VETO_VARIANCE_SHARE = 0.10
SMALL_LEVELS_SKILL_LOST = 0.25


@dataclass(frozen=True)
class Confounder(Challenge):
    kind: ClassVar[CheckKind] = "confounder"
    rows: Scored
    strata: Codes

    def leak(self, context: Context) -> Leak:
        return leak_test(self.rows, self.strata, context.claim.seed, context.alpha_to_fail)

    def rule(self, finding: Finding, context: Context) -> Check:
        leak = self.leak(context)
        return self.as_check(
            context, self._ruling(finding, leak, context), leak_p=leak.p, leak_variance_share=leak.variance_share
        )

    def _ruling(self, finding: Finding, leak: Leak, context: Context) -> Ruling:
        retrain = f"A model that does not read {self.subject}; more patients will not settle this."
        match finding:
            case "fail" if leak.p <= context.alpha_to_fail:
                return Ruling("fail", "confounded", f"the model adds little beyond {self.subject}")
            case "fail" | "suspected":
                return SUSPECTED
            case "pass" if leak.p <= ALPHA and leak.variance_share >= VETO_VARIANCE_SHARE:
                share = f"{leak.variance_share:.0%} of how scores vary within a class"
                return Ruling(
                    "undecided", "reads_attribute", f"the skill holds, but {self.subject} explains {share}", retrain
                )
            case "pass":
                return Ruling("pass", "not_confounded", "the skill holds")
            case "partial":
                return Ruling(
                    "undecided", "partly_confounded", f"part of the skill seems to come from {self.subject}", retrain
                )
            case "too_few_patients":
                return UNPROVEN


def confounder(subject: str, rows: Scored, strata: Strata, reference: Estimate | None = None) -> Confounder | Check:
    """`reference` is the AUROC of all `rows`, if the caller has it."""
    known = strata.codes != MISSING
    missing_share = rows.weight[~known].sum() / rows.weight.sum()
    if missing_share > MAX_MISSING_SHARE + 1e-9:
        detail = (
            f"'{subject}' is missing for {missing_share:.0%} of patients; the check allows {MAX_MISSING_SHARE:.0%}."
        )
        return not_run("confounder", subject, "missing_input", detail, remedy=f"The missing values of '{subject}'.")
    rows, codes = rows.where(known), strata.codes[known]
    effective = effective_patients(rows, codes)
    sizes = patients_per_stratum(rows, codes)
    detail = f"'{subject}' is constant here: it has no two levels of {MIN_PATIENTS} patients."
    constant = not_run("confounder", subject, "constant_here", detail, required=False)
    if np.count_nonzero(sizes) == 1:
        return constant
    if effective < MIN_EFFECTIVE_PATIENTS - 1e-9:
        detail = (
            f"'{subject}' cannot be separated from the label: patients who share it but differ in label are worth "
            f"{int(effective + 1e-9)} patients, and the check needs {MIN_EFFECTIVE_PATIENTS}."
        )
        fields = {"remedy": f"Patients of both classes who share a value of '{subject}'."}
        if effective >= 1:
            fields = shortfall(rows.patients, MIN_EFFECTIVE_PATIENTS / effective, f"the check of '{subject}' to run")
        return not_run("confounder", subject, "cannot_be_separated", detail, **fields)
    reference = reference if reference and known.all() else auroc(rows)
    setting = f"among patients with {'similar' if strata.binned else 'the same'} {subject}"
    lost = SkillLost.paired(reference, reference - auroc(rows, codes))
    mostly_one = np.count_nonzero(sizes >= MIN_PATIENTS) < 2 and sizes.max() > rows.patients / 2
    # Small levels are too few to clear a model, but together they may still carry a shortcut.
    suspicious = sizes.sum() - sizes.max() >= MIN_PATIENTS and lost.loss > SMALL_LEVELS_SKILL_LOST * lost.skill > 0
    return constant if mostly_one and not suspicious else Confounder(subject, lost, setting, rows, codes)
