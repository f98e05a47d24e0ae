"""Check N: does the skill survive when stain colour, background or ink no longer says anything about the label?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from histoaudit.core.results import Check, CheckKind, Nuisance
from histoaudit.statistics.challenges import (
    MIN_CONTROL_SKILL_KEPT,
    SUSPECTED,
    UNPROVEN,
    Challenge,
    Context,
    Ruling,
    not_run,
)
from histoaudit.statistics.jackknife import Estimate
from histoaudit.statistics.skill_lost import Finding, SkillLost

SETTINGS: dict[Nuisance, str] = {
    "stain": "when tiles take the stain colours of a random patient instead of one of their own class",
    "background": "when the glass is painted a neutral colour instead of its own",
    "ink": "when ink is painted out instead of as much tissue elsewhere",
}
EDIT_RUINS_MODEL = Ruling(
    "not_run",
    "control_invalid",
    "even the sham edit ruins this model, so the comparison says nothing",
    "A model that withstands small changes of colour.",
)

SAMPLE_RUINS_MODEL = EDIT_RUINS_MODEL._replace(
    meaning="a sample of each bag, under the sham edit, already loses the skill, so the comparison says nothing",
    remedy="A higher sampling.bag_tiles, or a model that withstands small changes of colour.",
)


@dataclass(frozen=True)
class NuisanceRemoved(Challenge):
    """The reference is the sham's AUROC, so harm that any such edit does is not counted."""

    kind: ClassVar[CheckKind] = "nuisance"
    unedited_auroc: float
    declared: bool

    def decide(self, context: Context) -> Check:
        if context.skill_shown and self.lost.skill <= MIN_CONTROL_SKILL_KEPT * (self.unedited_auroc - 0.5):
            return self.as_check(context, SAMPLE_RUINS_MODEL if context.claim.bags else EDIT_RUINS_MODEL)
        return super().decide(context)

    def rule(self, finding: Finding, context: Context) -> Check:
        retrain = f"A model that does not read the {self.subject}; more patients will not settle this."
        reads = f"the model reads the {self.subject}"
        undeclared = f"{reads}, which cannot convict it because the study does not list it under 'nuisances'"
        rulings: dict[Finding, Ruling] = {
            "pass": Ruling("pass", "ignores_nuisance", "the skill holds"),
            "fail": Ruling("fail", "reads_nuisance", reads)
            if self.declared
            else Ruling("undecided", "suspected", undeclared, retrain),
            "partial": Ruling(
                "undecided", "partly_confounded", f"part of the skill seems to come from the {self.subject}", retrain
            ),
            "suspected": SUSPECTED,
            "too_few_patients": UNPROVEN,
        }
        # Stain must always pass. The others, unless declared, hold back a verdict only when they look like a shortcut.
        required = self.declared or self.subject == "stain" or finding in ("fail", "suspected")
        return self.as_check(context, rulings[finding], required=required)


def nuisance(name: Nuisance, unedited: Estimate, sham: Estimate, removed: Estimate, declared: bool) -> NuisanceRemoved:
    return NuisanceRemoved(name, SkillLost.paired(sham, sham - removed), SETTINGS[name], unedited.value, declared)


def without_edits(declared: Sequence[Nuisance]) -> list[Check]:
    remedy = "Scores of the edited tiles."
    return [
        not_run("nuisance", name, "missing_input", f"The {name} was not edited.", remedy=remedy) for name in declared
    ]


def without_pixels(declared: Sequence[Nuisance]) -> list[Check]:
    """A head on feature files may read stain as well as any model, and nothing could show it."""
    return [
        not_run(
            "nuisance",
            name,
            "missing_input",
            f"The {name} cannot be edited in feature files, so the model may be reading it.",
            remedy="The slides and the encoder, in place of the feature files.",
        )
        for name in dict.fromkeys(["stain", *declared])
    ]
