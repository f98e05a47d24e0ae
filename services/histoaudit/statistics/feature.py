"""Check E: does removing the expected feature cost more than removing as much of something else?"""

import functools
import operator

from histoaudit.core.results import Check, CheckOutcome, Claim
from histoaudit.statistics.auroc import auroc
from histoaudit.statistics.challenges import NO_SKILL, not_run
from histoaudit.statistics.jackknife import ALPHA
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.units import Cohort

MIN_CONTROL_SKILL_KEPT = 0.5
MIN_CONTROL_DRAWS = 5


def feature(claim: Claim, masking: Cohort | None, skill_shown: bool) -> Check:
    """Never fails: a model may rest on other features that are just as valid."""
    subject = claim.relies_on
    if not subject:
        return not_run(
            "feature",
            "",
            "mechanism_untested",
            "The task does not say what the model should use; add 'relies_on'.",
        )
    draws = [] if masking is None else [name for name in masking.tiles.columns if name.startswith("control_")]
    if masking is None or len(draws) < MIN_CONTROL_DRAWS:
        return not_run(
            "feature",
            subject,
            "mechanism_untested",
            f"No masks of {subject} could be made at this resolution; use finer tiles.",
        )
    reference, masked = auroc(masking.scored()), auroc(masking.scored("masked"))
    # The mean of the draws' AUROCs. The AUROC of their mean score would average the damage away.
    control = functools.reduce(operator.add, (auroc(masking.scored(name)) for name in draws)).scaled(1 / len(draws))
    lost = SkillLost.paired(reference, control - masked)
    has_skill = skill_shown and lost.skill > 0
    outcome: CheckOutcome
    if not has_skill:
        outcome, code, meaning = NO_SKILL
    elif control.value - 0.5 < MIN_CONTROL_SKILL_KEPT * lost.skill:
        outcome, code, meaning = (
            "not_run",
            "control_invalid",
            "any edit ruins this model, so the comparison says nothing",
        )
    elif lost.share >= claim.thresholds.feature_effect and lost.is_above(0, ALPHA / 2):
        outcome, code, meaning = "pass", "relies_on_feature", f"the model relies on {subject}"
    else:
        outcome, code, meaning = (
            "undecided",
            "mechanism_unproven",
            f"the model is not shown to rely on {subject}",
        )
    return Check(
        kind="feature",
        subject=subject,
        outcome=outcome,
        reason_code=code,
        detail=f"AUROC goes from {reference.value:.2f} to {masked.value:.2f} with {subject} filled in, and to "
        f"{control.value:.2f} with the same masks displaced: {meaning}.",
        patients=reference.patients,
        reference_auroc=reference.value,
        challenged_auroc=masked.value,
        control_auroc=control.value,
        skill_lost=lost.interval() if has_skill else None,
    )
