"""Renders the report: one file, with no script and no outside request."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined
from scipy.special import expit

from histoaudit.core.nuclei import type_colour
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import KEPT, Audit, Check, Interval, Result, TaskData
from histoaudit.core.study_result import StudyResult
from histoaudit.report.display_items import DisplayItem, network_name
from histoaudit.report.figures import Exhibits
from histoaudit.report.methods import methods
from histoaudit.report.summary import summarise

VERDICTS = {
    "trustworthy": "Trustworthy",
    "partially_trustworthy": "Partially trustworthy",
    "deceptive": "Deceptive",
    "not_predictive": "Not predictive",
    "inconclusive": "Inconclusive",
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


def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("histoaudit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=_percent,
        gauge=_gauge_position,
        count_rows=_count_rows,
        network=network_name,
        signed=_signed,
        probability=lambda logit: f"{expit(logit):.3g}",
        check_rows=_check_rows,
        sha256=lambda key: PurePosixPath(key).stem,
    )
    environment.globals.update(
        VERDICTS=VERDICTS,
        QUESTIONS=QUESTIONS,
        STATUSES=STATUSES,
        LEVELS=LEVELS,
        MEASURED=MEASURED,
        type_colour=type_colour,
    )
    return environment


def render_report(result: Result, exhibits: Sequence[Exhibits] = (), items: Sequence[DisplayItem] = ()) -> str:
    """`exhibits` has one entry for each audit of a study, and none for a table of scores."""
    study = result if isinstance(result, StudyResult) else None
    return (
        templates()
        .get_template("report.html")
        .render(
            result=result,
            sections=list(itertools.zip_longest(result.audits, exhibits, study.predictors if study else ())),
            has_pixels=study is not None,
            summaries=summarise(result.audits, study.paper if study else ()),
            items=items,
            methods=methods(study) if study else [],
            input_hashes=list(_input_hashes(result.inputs)),
        )
    )


def _input_hashes(inputs: Sequence[InputDigest]) -> Iterator[tuple[str, str]]:
    """Each table by itself. Slides are many, so they share the hash of their sorted hashes, one a line."""
    yield from ((each.name, each.sha256) for each in inputs if each.kind in ("study", "table", "segmenter", "model"))
    for kind in ("slide", "annotation", "mask"):
        if digests := sorted(f"{each.sha256}\n" for each in inputs if each.kind == kind):
            yield f"All {len(digests)} {kind} files", hashlib.sha256("".join(digests).encode()).hexdigest()


def _percent(interval: Interval) -> str:
    def whole(share: float) -> str:
        return f"{round(100 * share)}%".replace("-", "\N{MINUS SIGN}")

    if interval.low is None or interval.high is None:
        return whole(interval.value)
    return f"{whole(interval.value)} ({whole(interval.low)} to {whole(interval.high)})"


def _signed(interval: Interval) -> str:
    value, low, high = (
        None if each is None else f"{each:+.3f}".replace("-", "\N{MINUS SIGN}")
        for each in interval.model_dump().values()
    )
    return f"{value} ({low} to {high})" if low and high else str(value)


def _check_rows(audits: Sequence[Audit]) -> dict[tuple[str, str], dict[str, Check]]:
    """Each challenge that any of a task's models met, by model."""
    rows: dict[tuple[str, str], dict[str, Check]] = defaultdict(dict)
    for audit in audits:
        for check in audit.checks[1:]:
            rows[check.kind, check.subject][audit.model] = check
    return rows


def _gauge_position(share: float) -> str:
    low, high = GAUGE_SHARES
    return f"{100 * (min(max(share, low), high) - low) / (high - low):.1f}%"


def _count_rows(data: TaskData) -> dict[tuple[str, str], Counter[str]]:
    rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for count in data.tile_counts:
        rows[count.site, count.label][count.status] += count.tiles
    return rows
