"""What the commands show. Users' text is never read as markup."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from histoaudit.core.progress import Monitor
from histoaudit.core.results import KEPT, Audit

if TYPE_CHECKING:
    from histoaudit.api import Run, TiledFile
    from histoaudit.core.study_result import StudyResult

VERDICT_STYLES = {
    "trustworthy": "bold blue",
    "deceptive": "bold red",
    "not_predictive": "bold",
    "inconclusive": "bold yellow",
}
MAX_EXCLUSIONS_SHOWN = 20


class ProgressBars(Monitor):
    """One bar for each step, on standard error. A log file gets a line as each step begins."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        self._bars = Progress(
            *columns, console=self._console, refresh_per_second=4, disable=not self._console.is_terminal
        )
        self._ids: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def begin(self, step: str, parts: int) -> None:
        # A hair under the whole, since shares that are summed as floats may fall just short of it.
        total = parts * (1 - 1e-9)
        if step in self._ids:
            self._bars.reset(self._ids[step], total=total)
            return
        self._ids[step] = self._bars.add_task(step, total=total)
        if not self._console.is_terminal:
            self._console.print(f"{step}...")

    def advance(self, step: str, parts: float) -> None:
        self._bars.advance(self._ids[step], parts)


def print_run(run: Run) -> None:
    print_study(run.result)
    if run.changes:
        print("\nComputed anew:", *run.changes, sep="\n  ")
    print(f"\nComputed {run.computed_calls} steps and reused {run.reused_calls}. Report: {run.report}")
    print(f"To see the slides: histoaudit view {shlex.quote(str(run.report.parent))}")


def print_study(result: StudyResult) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    excluded = result.excluded_slides
    for slide in excluded[:MAX_EXCLUSIONS_SHOWN]:
        console.print(f"Excluded {slide.slide}: {slide.reason}")
    if len(excluded) > MAX_EXCLUSIONS_SHOWN:
        console.print(f"{len(excluded)} slides were excluded in all; the report lists them.")
    if result.planted:
        console.print(f"Positive control: the labels are shuffled, and {result.planted} is planted to go with them.")
    for audit in result.audits:
        _print_audit(console, audit)
        for each in (each for task in result.paper if task.claim.task == audit.task for each in task.reproductions):
            if each.model == audit.model:
                console.print(f"  Reproduction of the paper: {each.conclusion.replace('_', ' ')}. {each.reason}")


def print_scores(audit: Audit, report: Path) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    for note in audit.notes:
        console.print(note)
    _print_audit(console, audit)
    console.print(f"\nReport: {report}")


def _print_audit(console: Console, audit: Audit) -> None:
    console.print(
        f"\n{audit.task} ({audit.model}):", Text(audit.verdict.replace("_", " "), VERDICT_STYLES[audit.verdict])
    )
    console.print(f"  {audit.reason}")
    if audit.auroc:
        console.print(f"  AUROC {audit.auroc} on {audit.patients} patients.")
    for item in audit.missing:
        console.print(f"  Missing: {item}")


def print_tiled(files: list[TiledFile]) -> None:
    for file in files:
        counts = file.tiles_by_status
        rejected = ", ".join(
            f"{count} {status.replace('_', ' ')}" for status, count in sorted(counts.items()) if status != KEPT
        )
        print(f"{file.table}: {counts[KEPT]} tiles; rejected: {rejected or 'none'}")
