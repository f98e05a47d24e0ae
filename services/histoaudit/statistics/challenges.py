"""What the transfer and confounder checks share: a comparison that waits for its decision."""

from dataclasses import dataclass

from histoaudit.core.results import Check, CheckKind, CheckOutcome, Claim
from histoaudit.statistics.skill_lost import SkillLost

MAX_MISSING_SHARE = 0.10
MAX_LABEL_ERROR = 0.10

Ruling = tuple[CheckOutcome, str, str]  # outcome, reason code, and what it means in words


@dataclass(frozen=True)
class Context:
    claim: Claim
    skill_shown: bool
    failable_checks: int  # the m of the Bonferroni correction


@dataclass(frozen=True)
class Challenge:
    kind: CheckKind
    subject: str
    lost: SkillLost
    setting: str  # completes "AUROC goes from A to B ..."

    @property
    def reference_auroc(self) -> float:
        return self.lost.skill + 0.5

    @property
    def challenged_auroc(self) -> float:
        return self.reference_auroc - self.lost.loss

    def decide(self, context: Context) -> Check:
        raise NotImplementedError

    def has_skill(self, context: Context) -> bool:
        return context.skill_shown and self.lost.skill > 0

    def as_check(self, context: Context, ruling: Ruling, **measures: float) -> Check:
        outcome, code, meaning = ruling
        if outcome == "fail" and context.claim.label_error > MAX_LABEL_ERROR:
            outcome, code = "undecided", "label_error"
            meaning = f"with {context.claim.label_error:.0%} of labels wrong, an honest model could do the same"
        return Check.model_validate(
            {
                "kind": self.kind,
                "subject": self.subject,
                "outcome": outcome,
                "reason_code": code,
                "detail": f"AUROC goes from {self.reference_auroc:.2f} to {self.challenged_auroc:.2f} "
                f"{self.setting}: {meaning}.",
                "patients": self.lost.patients,
                "reference_auroc": self.reference_auroc,
                "challenged_auroc": min(max(self.challenged_auroc, 0.0), 1.0),
                "skill_lost": self.lost.interval() if self.has_skill(context) else None,
                **measures,
            }
        )


NO_SKILL: Ruling = ("undecided", "no_skill", "the model has shown no skill that it could lose")
SUSPECTED: Ruling = (
    "undecided",
    "suspected",
    "a shortcut is suspected, but these patients are too few to be sure",
)
UNPROVEN: Ruling = (
    "undecided",
    "too_few_patients",
    "the skill seems to hold, but these patients are too few to be sure",
)


def not_run(kind: CheckKind, subject: str, code: str, detail: str, required: bool = True) -> Check:
    return Check(kind=kind, subject=subject, outcome="not_run", reason_code=code, detail=detail, required=required)
