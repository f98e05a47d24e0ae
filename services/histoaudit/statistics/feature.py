"""Check E: does removing the expected feature cost more than removing as much of something else?"""

from dataclasses import replace

import numpy as np
import pandas as pd

from histoaudit.core.results import COMPARABLE_COLUMN, MASK_AREA_COLUMN, REMOVED_COLUMN, Check, masking_column
from histoaudit.statistics.auroc import auroc
from histoaudit.statistics.challenges import (
    MIN_CONTROL_SKILL_KEPT,
    MIN_PATIENTS,
    NO_SKILL,
    Context,
    Ruling,
    not_run,
    shortfall,
)
from histoaudit.statistics.jackknife import ALPHA, Estimate, mean_of
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.units import Cohort

MIN_CONTROL_DRAWS = 5
MIN_AREA_RATIO = 2 / 3
SCORE_DECIMALS = 9  # so that those which lost nothing tie
ALPHA_TO_PASS = 0.005  # at 0.025, over 1% of the models that ignore the feature pass


def feature_of(edits: Cohort | None, context: Context, from_feature_files: bool = False) -> Check:
    subject = context.claim.relies_on
    if edits is None or len(_draws(edits, "")) < MIN_CONTROL_DRAWS:
        if from_feature_files:
            detail = f"Feature files have no pixels in which to find {subject}."
            remedy = "The slides and the encoder, or outlines or regions that the model should rely on."
            return not_run("feature", subject, "mechanism_untested", detail, remedy=remedy)
        detail = f"No masks of {subject} could be made at this resolution."
        return not_run("feature", subject, "mechanism_untested", detail, remedy=f"Tiles fine enough to show {subject}.")
    if problem := _unfair_masks(edits.tiles, subject):
        return not_run("feature", subject, "mechanism_untested", problem, remedy="A feature that both classes have.")
    if REMOVED_COLUMN in edits.tiles:
        return _feature_of_bags(edits, context)
    check, of_all = _judged(edits, "", context), masking_column("audit", 0)
    # Tumour nuclei lie in one class, so filling them in shifts that class alone, whatever the model reads.
    if (
        check.outcome == "pass"
        and _draws(edits, of_all)
        and (whole := _judged(edits, of_all, context)).outcome != "pass"
    ):
        detail = (
            f"Filling in {subject} costs skill, but filling in all nuclei is not shown to (AUROC "
            f"{whole.challenged_auroc:.2f}, control {whole.control_auroc:.2f}), so their masks may only mark one class."
        )
        return whole.model_copy(update={"detail": detail})
    return check


def _draws(edits: Cohort, prefix: str) -> list[str]:
    return [name for name in edits.tiles.columns if name.startswith(f"{prefix}control_")]


def _unfair_masks(tiles: pd.DataFrame, subject: str) -> str:
    """A user's own mask may have been drawn in one class only, and has no wider feature to be checked against."""
    if MASK_AREA_COLUMN not in tiles:
        return ""
    if _alike(areas := _by_class(tiles, tiles[MASK_AREA_COLUMN])):
        return ""
    return (
        f"The masks of {subject} cover {areas[True]:.0%} of the positive tiles' area and {areas[False]:.0%} of the "
        "negative ones'. Filling them in would shift one class alone, or neither, whatever the model reads."
    )


def _feature_of_bags(edits: Cohort, context: Context) -> Check:
    """Bags that keep the feature are left out: beside bags that lost it, they would scramble any head's ranking."""
    subject, needed = context.claim.relies_on, context.claim.thresholds.fail_skill_lost
    bags = replace(edits, tiles=edits.tiles[edits.tiles[COMPARABLE_COLUMN] > 0])
    reduced = bags.tiles[REMOVED_COLUMN] > 0
    if (count := bags.raw().rarer_class_patients if reduced.any() else 0) < MIN_PATIENTS:
        detail = f"{count} patients of one class have a bag that can be rid of {subject}; {MIN_PATIENTS} are needed."
        remedy = "Slides of both classes, each examined for the feature, that hold tiles with and without it."
        return not_run("feature", subject, "mechanism_untested", detail, remedy=remedy)
    if _alike(_by_class(bags.tiles, reduced)):
        return _judged(bags, "", context)
    # Taking tiles from one class shifts it, if the model merely scores such tiles high wherever they are.
    return _judged(bags, "", context, share_if_one_sided=needed)


def _convergence(edits: Cohort, prefix: str) -> Estimate:
    """Above 0 if losing the feature lowers positives more than negatives. Noise alone also lowers an AUROC."""
    masked = edits.raw(f"{prefix}masked")
    control = np.mean([edits.raw(name).score for name in _draws(edits, prefix)], axis=0)
    return auroc(replace(masked, score=(control - masked.score).round(SCORE_DECIMALS))).scaled(1, -0.5)


def _by_class(rows: pd.DataFrame, values: pd.Series) -> pd.Series:
    """The mean over each class's patients."""
    return values.groupby([rows["label"], rows["patient"]]).mean().groupby("label").mean()


def _alike(by_class: pd.Series) -> bool:
    return bool(by_class.min() > MIN_AREA_RATIO * by_class.max())


def _judged(edits: Cohort, prefix: str, context: Context, share_if_one_sided: float = 0) -> Check:
    """Never fails: a model may rest on other features that are just as valid."""
    subject = context.claim.relies_on
    unedited, masked, *controls = (
        auroc(edits.scored(name)) for name in ("score", f"{prefix}masked", *_draws(edits, prefix))
    )
    control = mean_of(controls)
    lost = SkillLost.paired(unedited, control - masked)
    has_skill = context.skill_shown and lost.skill > 0
    other_evidence = "Other evidence of what the model reads, such as region truth."
    fields = {}
    if not has_skill:
        ruling = NO_SKILL
    elif control.value - 0.5 < MIN_CONTROL_SKILL_KEPT * lost.skill:
        ruling = Ruling(
            "not_run", "control_invalid", "any edit ruins this model, so the comparison says nothing", other_evidence
        )
    elif lost.share < context.claim.thresholds.feature_effect:
        ruling = Ruling(
            "undecided", "mechanism_unproven", f"the model is not shown to rely on {subject}", other_evidence
        )
    elif not lost.is_above(0, ALPHA_TO_PASS):
        ruling = Ruling(
            "undecided", "too_few_patients", f"it may rely on {subject}, but these patients are too few to be sure"
        )
        fields = shortfall(lost.patients, lost.growth_to_reject(0, ALPHA_TO_PASS), f"the feature check of '{subject}'")
    elif not SkillLost.paired(unedited, _convergence(edits, prefix)).is_above(0, ALPHA_TO_PASS):
        doubt = "the scores may only get noisier, as the loss is not shown to move the classes together"
        ruling = Ruling("undecided", "mechanism_unproven", doubt, other_evidence)
    elif not lost.is_above(share_if_one_sided, ALPHA):
        doubt = (
            "mostly one class has such tiles, so losing them must be shown to cost over "
            f"{share_if_one_sided:.0%} of the skill"
        )
        ruling = Ruling("undecided", "mechanism_unproven", doubt, other_evidence)
    else:
        ruling = Ruling("pass", "relies_on_feature", f"the model relies on {subject}")
    edit, sham = (
        (f"when each bag loses its tiles of '{subject}'", "when it loses as many at random")
        if context.claim.bags
        else (f"with {subject} filled in", "with the same masks displaced")
    )
    return Check(
        kind="feature",
        subject=subject,
        outcome=ruling.outcome,
        reason_code=ruling.code,
        detail=f"AUROC goes from {unedited.value:.2f} to {masked.value:.2f} {edit}, and to {control.value:.2f} {sham}: "
        f"{ruling.meaning}.",
        patients=unedited.patients,
        reference_auroc=unedited.value,
        challenged_auroc=masked.value,
        control_auroc=control.value,
        skill_lost=lost.interval() if has_skill else None,
        **{"remedy": ruling.remedy, **fields},
    )
