"""Raw scores that are pooled over folds carry each fold model's offset, which must not decide a verdict.

Where folds differ in prevalence, as whole sites do, chance offsets add to the pooled AUROC or take from it.
"""

from dataclasses import dataclass

from histoaudit.core.recipes import Thresholds
from histoaudit.core.results import Check
from histoaudit.statistics.auroc import Scored, auroc, effective_patients
from histoaudit.statistics.confounder import MIN_EFFECTIVE_PATIENTS
from histoaudit.statistics.skill import skill
from histoaudit.statistics.units import Cohort

REMEDY = "Folds that are stratified by label, with sites held out as external cohorts."


@dataclass(frozen=True)
class FoldOffsets:
    detail: str = ""
    may_hide_skill: bool = False
    may_make_skill: bool = False

    def doubted(self, check: Check) -> Check:
        """A failure that the offsets could have caused becomes undecided."""
        doubt = self.may_hide_skill if check.kind == "skill" else self.may_make_skill and check.kind != "nuisance"
        if check.outcome != "fail" or not doubt:
            return check
        changes = {"outcome": "undecided", "reason_code": "fold_offsets", "detail": self.detail, "remedy": REMEDY}
        return check.model_copy(update=changes)


def fold_offsets(internal: Cohort, rows: Scored, pooled_auroc: float, limits: Thresholds) -> FoldOffsets:
    folds = internal.folds
    if internal.ranked or not folds.any() or effective_patients(rows, folds) < MIN_EFFECTIVE_PATIENTS:
        return FoldOffsets()
    within = auroc(rows, folds)
    return FoldOffsets(
        f"AUROC is {pooled_auroc:.2f} over all folds but {within.value:.2f} within them, so the offsets of the "
        "folds' models may be what decides this.",
        may_hide_skill=skill(within, rows.rarer_class_patients, limits).outcome != "fail",
        may_make_skill=pooled_auroc - within.value > limits.pass_skill_lost * (pooled_auroc - 0.5),
    )
