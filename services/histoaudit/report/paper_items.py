"""Gives each of a study's tables and figures the number of its counterpart in the paper."""

from collections import Counter
from collections.abc import Iterator, Sequence

from histoaudit.core.paper import PaperTask, Role
from histoaudit.core.results import INTERNAL
from histoaudit.core.study_result import StudyResult
from histoaudit.report import paper_figures, paper_tables
from histoaudit.report.display_items import DisplayItem
from histoaudit.report.drawing import draw_table
from histoaudit.report.paper_figures import Figured, PaperExhibits
from histoaudit.report.paper_tables import Tabled

MAX_TASKS_IN_FIGURE_1 = 6


def display_items(result: StudyResult, exhibits: Sequence[PaperExhibits]) -> list[DisplayItem]:
    """`exhibits` has one entry for each task."""
    designs = [
        (task.claim, data.split, shown.slides[0])
        for task, data, shown in zip(result.paper, result.data, exhibits, strict=True)
        if data.split
    ]
    parts: list[tuple[str, str, Tabled | Figured | None]] = [
        ("figure_1", "", paper_figures.design(designs[:MAX_TASKS_IN_FIGURE_1])),
        ("table_cohort", "", paper_tables.cohort(result)),
    ]
    for task, shown, suffix in zip(result.paper, exhibits, suffixes(result.paper), strict=True):
        parts += [(stem + suffix, task.claim.task, part) for stem, part in _of_task(result, task, shown)]
    return [_item(stem, task, part) for stem, task, part in parts if part]


def suffixes(tasks: Sequence[PaperTask]) -> Iterator[str]:
    """Files are named for a task's role, never by the user. A second task of one role gets such as table_1_2."""
    seen: Counter[Role] = Counter()
    for task in tasks:
        seen[task.claim.role] += 1
        yield f"_{seen[task.claim.role]}" if seen[task.claim.role] > 1 else ""


def _of_task(
    result: StudyResult, task: PaperTask, shown: PaperExhibits
) -> Iterator[tuple[str, Tabled | Figured | None]]:
    role, tiles = task.claim.role, paper_figures.confident_tiles(task, shown)
    match role:
        case "molecular":
            sequenced = [slide for slide in shown.slides if len(slide.regions)]
            yield "table_1", paper_tables.performance(task, INTERNAL)
            yield "figure_s1", paper_figures.slides_against_regions(task)
            yield "figure_2", paper_figures.localisation(task, sequenced) if sequenced else None
            yield "table_s2", paper_tables.performance(task, "external")
            yield "table_3", paper_tables.agreement(task)
            yield f"figure_{role}_tiles", tiles
        case "origin":
            yield "table_2", paper_tables.performance(task, INTERNAL)
            yield "table_s3", paper_tables.performance(task, "external")
            yield "figure_3", tiles
        case "detection":
            yield "table_s4", paper_tables.performance(task, "all")
            yield "figure_4", paper_figures.heatmaps(task, shown.slides)
            yield "figure_5", tiles
    yield f"table_{role}_subtypes", paper_tables.subtypes(task)
    yield f"table_{role}_masking", paper_tables.masking(task)
    yield (
        f"table_{role}_overlap",
        paper_tables.overlap([audit for audit in result.audits if audit.task == task.claim.task]),
    )
    if role != "molecular":
        yield f"table_{role}_agreement", paper_tables.agreement(task)


def _item(stem: str, task: str, part: Tabled | Figured) -> DisplayItem:
    kind, number = stem.split("_")[:2]
    title = f"{kind.capitalize()} {number.upper()}. {part.title}" if number[-1].isdigit() else part.title
    if isinstance(part, Figured):
        return DisplayItem(stem, task, title, part.caption, part.data, part.drawn)
    return DisplayItem(
        stem, task, title, part.caption, part.data, draw_table(title, part.caption, part.cells), part.cells
    )
