"""What the checks that can convict share: a comparison of two AUROCs that waits for its ruling."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from histoaudit.core.results import Check, CheckKind, CheckOutcome, Claim
from histoaudit.statistics.jackknife import ALPHA
from histoaudit.statistics.skill_lost import Finding, SkillLost

MIN_PATIENTS = 10
MAX_MISSING_SHARE = 0.10
MAX_LABEL_ERROR = 0.10
MIN_CONTROL_SKILL_KEPT = 0.5  # below this, a control edit ruins the model by itself
MAX_GROWTH = 100  # past this, the estimate sits so near a threshold that a number would mislead


class Ruling(NamedTuple):
    outcome: CheckOutcome
    code: str
    meaning: str
    remedy: str = ""


NO_SKILL = Ruling("undecided", "no_skill", "the model has shown no skill that it could lose")
SUSPECTED = Ruling("undecided", "suspected", "a shortcut is suspected, but these patients are too few to be sure")
UNPROVEN = Ruling("undecided", "too_few_patients", "the skill seems to hold, but these patients are too few to be sure")


@dataclass(frozen=True)
class Context:
    claim: Claim
    skill_shown: bool
    failable_checks: int  # the m of the Bonferroni correction

    @property
    def alpha_to_fail(self) -> float:
        return ALPHA / self.failable_checks


@dataclass(frozen=True)
class Challenge(ABC):
    kind: ClassVar[CheckKind]
    subject: str
    lost: SkillLost
    setting: str  # completes "AUROC goes from A to B ..."

    @property
    def reference_auroc(self) -> float:
        return self.lost.skill + 0.5

    @property
    def challenged_auroc(self) -> float:
        return min(max(self.reference_auroc - self.lost.loss, 0.0), 1.0)

    @property
    def patients(self) -> int:
        """Those that must grow in number for the comparison to sharpen."""
        return self.lost.patients

    def decide(self, context: Context) -> Check:
        if not self.has_skill(context):
            return self.as_check(context, NO_SKILL)
        return self.rule(self.lost.finding(context.claim.thresholds, context.failable_checks), context)

    @abstractmethod
    def rule(self, finding: Finding, context: Context) -> Check: ...

    def has_skill(self, context: Context) -> bool:
        return context.skill_shown and self.lost.skill > 0

    def as_check(self, context: Context, ruling: Ruling, **fields: Any) -> Check:
        if ruling.outcome == "fail" and self.kind != "nuisance" and context.claim.label_error > MAX_LABEL_ERROR:
            meaning = f"with {context.claim.label_error:.0%} of labels wrong, an honest model could do the same"
            ruling = Ruling("undecided", "label_error", meaning, f"Labels with at most {MAX_LABEL_ERROR:.0%} errors.")
        return Check(
            kind=self.kind,
            subject=self.subject,
            outcome=ruling.outcome,
            reason_code=ruling.code,
            detail=f"AUROC goes from {self.reference_auroc:.2f} to {self.challenged_auroc:.2f} "
            f"{self.setting}: {ruling.meaning}.",
            patients=self.lost.patients,
            reference_auroc=self.reference_auroc,
            challenged_auroc=self.challenged_auroc,
            skill_lost=self.lost.interval() if self.has_skill(context) else None,
            **{"remedy": ruling.remedy, **self._shortfall(context, ruling), **fields},
        )

    def _shortfall(self, context: Context, ruling: Ruling) -> dict[str, Any]:
        thresholds = context.claim.thresholds
        if ruling is SUSPECTED:
            growth = self.lost.growth_to_reject(thresholds.pass_skill_lost, context.alpha_to_fail)
        elif ruling is UNPROVEN:
            growth = self.lost.growth_to_reject(thresholds.fail_skill_lost, ALPHA)
        elif ruling.code in ("partly_confounded", "partly_transfers"):
            # Between the thresholds no cohort settles it, but only a narrow interval shows that it is between.
            growth = self.lost.growth_to_resolve(thresholds.fail_skill_lost - thresholds.pass_skill_lost)
            if growth <= 1:
                return {}
        else:
            return {}
        return shortfall(self.patients, growth, f"the {self.kind} check of '{self.subject}'")


def shortfall(patients: int, growth: float, purpose: str) -> dict[str, Any]:
    """The `remedy` and `more_patients` of a check that needs a cohort `growth` times as large."""
    if not growth <= MAX_GROWTH:
        return {"remedy": f"Many times more patients, for {purpose}."}
    more = max(10, 10 * math.ceil(patients * (growth - 1) / 10))
    return {"remedy": f"About {more} more patients like these, for {purpose}.", "more_patients": more}


def not_run(kind: CheckKind, subject: str, code: str, detail: str, **fields: Any) -> Check:
    return Check(kind=kind, subject=subject, outcome="not_run", reason_code=code, detail=detail, **fields)


def decided(prepared: Challenge | Check, context: Context) -> Check:
    return prepared.decide(context) if isinstance(prepared, Challenge) else prepared
