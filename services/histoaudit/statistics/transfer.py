"""Check T: does the skill hold in a cohort that was never trained on?"""

from dataclasses import dataclass
from typing import ClassVar

from histoaudit.core.results import Check, CheckKind
from histoaudit.statistics.auroc import Scored, auroc
from histoaudit.statistics.challenges import (
    MAX_MISSING_SHARE,
    MIN_PATIENTS,
    SUSPECTED,
    UNPROVEN,
    Challenge,
    Context,
    Ruling,
    not_run,
)
from histoaudit.statistics.jackknife import Estimate
from histoaudit.statistics.skill import REVERSED_AUROC
from histoaudit.statistics.skill_lost import Finding, SkillLost

ANOTHER_COHORT = "Another external cohort, with cases as hard as the internal ones."
RULINGS: dict[Finding, Ruling] = {
    "pass": Ruling("pass", "transfers", "the skill holds"),
    "fail": Ruling("fail", "does_not_transfer", "the model stops working on patients from elsewhere"),
    "partial": Ruling("undecided", "partly_transfers", "only part of the skill seems to transfer", ANOTHER_COHORT),
    "suspected": SUSPECTED,
    "too_few_patients": UNPROVEN,
}
STILL_USEFUL = Ruling(
    "undecided",
    "does_not_transfer",
    "the skill does not transfer, though harder cases could explain that",
    ANOTHER_COHORT,
)
NO_EXTERNAL_COHORT = not_run(
    "transfer",
    "",
    "missing_input",
    "No external cohort was given, so the model was not tested elsewhere.",
    remedy=f"An external cohort with at least {MIN_PATIENTS} patients of each class; about 60 in all is usual.",
)


@dataclass(frozen=True)
class Transfer(Challenge):
    kind: ClassVar[CheckKind] = "transfer"
    both_cohorts_patients: int

    @property
    def patients(self) -> int:
        return self.both_cohorts_patients

    def rule(self, finding: Finding, context: Context) -> Check:
        still_useful = finding == "fail" and self.challenged_auroc >= context.claim.thresholds.useful_auroc
        ruling = STILL_USEFUL if still_useful else RULINGS[finding]
        if ruling.outcome == "fail" and self.challenged_auroc <= REVERSED_AUROC:
            ruling = ruling._replace(meaning="the model gets them backwards, unless that cohort's classes are swapped")
        return self.as_check(context, ruling)


def transfer(name: str, internal: Estimate, external: Scored | None, missing_share: float = 0.0) -> Challenge | Check:
    if external is None or external.rarer_class_patients < MIN_PATIENTS:
        count = external.rarer_class_patients if external else 0
        return not_run(
            "transfer",
            name,
            "too_few_patients",
            f"Cohort '{name}' has {count} patients in its smaller class; the check needs {MIN_PATIENTS}.",
            remedy=f"At least {MIN_PATIENTS - count} more patients of the smaller class in cohort '{name}'.",
            more_patients=MIN_PATIENTS - count,
        )
    if missing_share > MAX_MISSING_SHARE + 1e-9:
        detail = f"{missing_share:.0%} of the scores of cohort '{name}' are missing, over {MAX_MISSING_SHARE:.0%}."
        return not_run("transfer", name, "missing_scores", detail, remedy=f"The missing scores of cohort '{name}'.")
    lost = SkillLost.between_cohorts(internal, auroc(external))
    return Transfer(name, lost, f"in cohort '{name}'", internal.patients + external.patients)
