"""`histoaudit check`."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from histoaudit.cli.options import EXIT_BAD_INPUT
from histoaudit.cli.server_option import has_server

if TYPE_CHECKING:
    from histoaudit.core.preflight import TaskOutlook


def check(
    study: Annotated[Path, typer.Argument(help="The study file (YAML).")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also write check.json, and check.html with outlines on thumbnails."),
    ] = None,
) -> None:
    """List every problem of a study before it runs, with its counts, its cost and the best verdict it could reach."""
    from histoaudit.api.checking import PAGE_FILE, check_study
    from histoaudit.cli import remote
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        result = (remote.check_study if has_server() else check_study)(study, out, monitor=bars)
    if result.slides:
        print(f"{result.slides} slides of {result.patients} patients were checked.")
    for note in result.notes:
        print(note)
    for task in result.tasks:
        _print_task(task)
    if result.cost:
        print(f"\n{result.cost}")
    if out:
        print(f"Page: {out / PAGE_FILE}")
    if not result.problems:
        hint = "" if out else " With --out DIR, a page shows the outlines over thumbnails."
        print(f"No problems were found.{hint}")
        return
    print(f"\nProblems: {len(result.problems)}", *(each.message for each in result.problems), sep="\n", file=sys.stderr)
    raise typer.Exit(EXIT_BAD_INPUT)


def _print_task(task: TaskOutlook) -> None:
    models, verdict = ", ".join(task.models), task.best_verdict.replace("_", " ")
    print(f"\n{task.task} ({models}): at best {verdict}, on {task.tested_patients} tested patients.")
    print("  Patients (slides) of each class:")
    for (cohort, site), rows in itertools.groupby(task.counts, lambda row: (row.cohort, row.site)):
        classes = "; ".join(f"{row.label} {row.patients} ({row.slides})" for row in rows)
        print(f"      site {site}: {classes}" if site else f"    {cohort}: {classes}")
    for each in task.checks:
        passes = "" if each.honest_passes is None else f"an honest model passes {each.honest_passes:.0%} of the time"
        fails = "" if each.shortcut_fails is None else f", and a pure shortcut fails {each.shortcut_fails:.0%}"
        name = f"{each.kind} ({each.subject})" if each.subject else each.kind
        print(f"  Check of {name}: {each.cannot_run or passes + fails + '.'}")
    if task.best_verdict == "trustworthy":
        share = f"{task.honest_trustworthy:.0%} of {task.simulations} simulations"
        print(f"  An honest model with an AUROC of 0.85 is called trustworthy in {share}.")
    for item in task.missing:
        print(f"  Missing: {item}")
