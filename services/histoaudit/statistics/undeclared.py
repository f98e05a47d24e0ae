"""Properties that nobody declared. They never convict, since they were not part of the plan."""

from collections import defaultdict
from dataclasses import replace

import pandas as pd

from histoaudit.core.results import MEASURED_COLUMN, Check
from histoaudit.statistics.auroc import Scored
from histoaudit.statistics.challenges import NO_SKILL, Context, Ruling
from histoaudit.statistics.confounder import Confounder, confounder
from histoaudit.statistics.jackknife import ALPHA, Estimate
from histoaudit.statistics.strata import QUANTILE_BINS, stratify
from histoaudit.statistics.units import Cohort

# Biology can cause sharpness too, but a model that reads only focus passes every other check, so it must block.
BIOLOGY_CAN_CAUSE = ("amount of stain", "tissue area")
PATIENTS_PER_BIN = 18
MAX_BINS = 10


def undeclared(
    slides: pd.DataFrame, internal: Cohort, rows: Scored, reference: Estimate, context: Context
) -> list[Check]:
    """One check for each property. A property with several parts, such as a colour, answers for its worst."""
    # Finer than quintiles where patients allow: the bin that straddles two groups of slides hides part of a shortcut.
    bins = min(max(rows.patients // PATIENTS_PER_BIN, QUANTILE_BINS), MAX_BINS)
    by_slide = slides.set_index("slide")
    slide_codes, names = pd.factorize(internal.tiles["slide"])
    parts: dict[str, list[Check]] = defaultdict(list)
    for column in by_slide.columns[by_slide.columns.str.startswith(MEASURED_COLUMN)]:
        name = column.split(":")[1]
        of_tiles = pd.Series(
            pd.Categorical(by_slide[column].reindex(names, fill_value=""))[slide_codes], internal.tiles.index
        )
        prepared = confounder(name, rows, stratify(internal.values(of_tiles), rows, bins), reference)
        parts[name].append(_ruled(prepared, context) if isinstance(prepared, Confounder) else _gated(prepared))
    return [max(checks, key=_worry) for checks in parts.values()]


def _ruled(challenge: Confounder, context: Context) -> Check:
    if not challenge.has_skill(context):
        return challenge.as_check(context, NO_SKILL, required=False)
    name = challenge.subject
    large = challenge.lost.share >= context.claim.thresholds.fail_skill_lost
    leak_p = challenge.leak(replace(context, failable_checks=1)).p if large else None
    if leak_p is None or leak_p > ALPHA:
        ruling = Ruling("pass", "no_sign", "no sign that this is a shortcut")
    elif name in BIOLOGY_CAN_CAUSE:
        ruling = Ruling("undecided", "lead", f"the model adds little beyond {name}, which biology may also cause")
    else:
        excuse = " If the biology causes it, list it under 'explains'." if name == "sharpness" else ""
        remedy = f"Slides on which {name} does not go with the label.{excuse}"
        ruling = Ruling(
            "undecided", "undeclared_shortcut", f"the model adds little beyond {name}, which nobody declared", remedy
        )
    return challenge.as_check(context, ruling, required=ruling.code == "undeclared_shortcut", leak_p=leak_p)


def _gated(check: Check) -> Check:
    blocks = check.reason_code == "cannot_be_separated" and check.subject not in BIOLOGY_CAN_CAUSE
    return check.model_copy(update={"required": blocks})


def _worry(check: Check) -> tuple[bool, bool, float]:
    return check.required, check.reason_code == "lead", check.skill_lost.value if check.skill_lost else -float("inf")
