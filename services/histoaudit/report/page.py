"""Renders the report: one file, with no script and no outside request."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from histoaudit.core.nuclei import type_colour
from histoaudit.core.results import KEPT, Interval, Result, StudyResult, TaskData
from histoaudit.report.figures import Exhibits

VERDICTS = {
    "trustworthy": (
        "Trustworthy",
        "It passed every check below. That holds for this claim, these cohorts and these attributes.",
    ),
    "deceptive": ("Deceptive", "Its accuracy rests on a shortcut. Do not rely on it for this task."),
    "not_predictive": ("Not predictive", "It does not predict the label well enough to be of use."),
    "inconclusive": ("Inconclusive", "The evidence neither clears nor convicts it."),
}
QUESTIONS = {
    "skill": "Does it predict the label?",
    "transfer": "Does it work elsewhere?",
    "confounder": "Is it free of this shortcut?",
    "region": "Does it find the right regions?",
    "nuisance": "Does it ignore this artefact?",
    "feature": "Does it use the expected feature?",
}
STATUSES = {
    KEPT: "Kept",
    "background": "Background",
    "low_contrast": "Low contrast",
    "no_stain": "Too little stain",
    "stain_fit_failed": "Stains not separable",
}
LEVELS = {
    "tile": "Tiles, patients weighing the same",
    "tile_unweighted": "Tiles, unweighted",
    "slide": "Slides",
    "patient": "Patients",
}
MEASURED = {"no_sign": "no sign", "lead": "lead", "constant_here": "constant"}
GAUGE_SHARES = (-0.25, 1.25)


def render_report(result: Result, exhibits: Sequence[Exhibits] = ()) -> str:
    """`exhibits` has one entry for each audit of a study, and none for a table of scores."""
    environment = Environment(
        loader=PackageLoader("histoaudit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=_percent, gauge=_gauge_position, count_rows=_count_rows)
    environment.globals.update(
        VERDICTS=VERDICTS,
        QUESTIONS=QUESTIONS,
        STATUSES=STATUSES,
        LEVELS=LEVELS,
        MEASURED=MEASURED,
        type_colour=type_colour,
    )
    return environment.get_template("report.html").render(
        result=result,
        sections=list(itertools.zip_longest(result.audits, exhibits)),
        has_pixels=isinstance(result, StudyResult),
    )


def _percent(interval: Interval) -> str:
    def whole(share: float) -> str:
        return f"{round(100 * share)}%".replace("-", "\N{MINUS SIGN}")

    if interval.low is None or interval.high is None:
        return whole(interval.value)
    return f"{whole(interval.value)} ({whole(interval.low)} to {whole(interval.high)})"


def _gauge_position(share: float) -> str:
    low, high = GAUGE_SHARES
    return f"{100 * (min(max(share, low), high) - low) / (high - low):.1f}%"


def _count_rows(data: TaskData) -> dict[tuple[str, str], Counter[str]]:
    rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for count in data.tile_counts:
        rows[count.site, count.label][count.status] += count.tiles
    return rows
