"""Check T: does the skill hold in a cohort that was never trained on?"""

from dataclasses import dataclass

from histoaudit.core.results import Check
from histoaudit.statistics.auroc import Scored, auroc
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
from histoaudit.statistics.jackknife import Estimate
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.strata import MIN_PATIENTS

NO_EXTERNAL_COHORT = not_run(
    "transfer", "", "missing_input", "No external cohort was given; name one in the 'cohort' column."
)


@dataclass(frozen=True)
class Transfer(Challenge):
    def decide(self, context: Context) -> Check:
        return self.as_check(context, self._ruling(context) if self.has_skill(context) else NO_SKILL)

    def _ruling(self, context: Context) -> Ruling:
        thresholds = context.claim.thresholds
        match self.lost.finding(thresholds, context.failable_checks):
            case "pass":
                return "pass", "transfers", "the skill holds"
            case "fail" if self.challenged_auroc < thresholds.useful_auroc:
                return "fail", "does_not_transfer", "the model stops working on patients from elsewhere"
            case "fail":
                return (
                    "undecided",
                    "does_not_transfer",
                    "the skill does not transfer, though harder cases could explain that",
                )
            case "partial":
                return "undecided", "partly_transfers", "only part of the skill transfers"
            case "suspected":
                return SUSPECTED
            case "too_few_patients":
                return UNPROVEN


def transfer(name: str, internal: Estimate, external: Scored | None, missing_patients: int) -> Challenge | Check:
    if external is None or external.rarer_class_patients < MIN_PATIENTS:
        count = external.rarer_class_patients if external else 0
        detail = f"Cohort '{name}' has {count} patients in its smaller class; the check needs {MIN_PATIENTS}."
        return not_run("transfer", name, "too_few_patients", detail)
    if missing_patients > MAX_MISSING_SHARE * (external.patients + missing_patients):
        detail = (
            f"{missing_patients} patients of cohort '{name}' have no usable tile, over {MAX_MISSING_SHARE:.0%} of it."
        )
        return not_run("transfer", name, "missing_scores", detail)
    return Transfer("transfer", name, SkillLost.between_cohorts(internal, auroc(external)), f"in cohort '{name}'")
