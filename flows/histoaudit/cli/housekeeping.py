"""The commands that look after a store."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from histoaudit.cli.options import EXIT_FAILED

MAX_KEYS_SHOWN = 20

StoreFolder = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="A run's results, or a store. By default HISTOAUDIT_STORE.")
]

runs = typer.Typer(help="List and forget the runs that a store keeps.", no_args_is_help=True, rich_markup_mode=None)


def gc(
    folder: StoreFolder = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    min_age_hours: Annotated[float, typer.Option(help="Keep whatever was written or used more recently.")] = 24,
) -> None:
    """Remove from a store what no run, model, upload or operation needs."""
    from rich.filesize import decimal

    from histoaudit.api import housekeeping

    found = housekeeping.gc(folder, dry_run=dry_run, min_age_hours=min_age_hours)
    freed, place = decimal(found.freed_bytes.total()), housekeeping.place_of_store(folder)
    print(f"{'Would free' if dry_run else 'Freed'} {freed}; the store {place} keeps {decimal(found.kept_bytes)}.")
    for kind, size_bytes in found.freed_bytes.most_common():
        print(f"  {kind}: {found.removed[kind]:,}, {decimal(size_bytes)}")
    if found.too_new_bytes:
        remedy = " --min-age-hours sets how new." if min_age_hours else ""
        print(f"{decimal(found.too_new_bytes)} is kept only because it is new.{remedy}")
    if found.too_new_bytes and found.unfinished:
        since = datetime.fromtimestamp(min(found.unfinished.values())).astimezone()
        print(
            f"Whatever is newer than {since:%Y-%m-%d %H:%M} stays for unfinished runs and operations, until they end "
            "or are forgotten. See 'histoaudit runs list'."
        )


def verify(folder: StoreFolder = None) -> None:
    """Read a whole store against its checksums. Exits with 1 if anything is damaged or missing."""
    from rich.filesize import decimal

    from histoaudit.api.housekeeping import place_of_store, verify_store

    found = verify_store(folder)
    checked = f"{found.checked:,} files of {place_of_store(folder)}, {decimal(found.checked_bytes)}"
    print(f"Checked {checked}. Damaged: {len(found.damaged):,}. Missing: {len(found.missing):,}.")
    for fault, keys in (("damaged", found.damaged), ("missing", found.missing)):
        for key in keys[:MAX_KEYS_SHOWN]:
            print(f"  {fault}: {key}")
    if found.damaged or found.missing:
        print("Running a study again makes its own anew. Send uploads again, and restore the rest from a backup.")
    for name in found.damaged_models:
        print(f"The model '{name}' cannot score. Register it again with --replace.")
    if found.damaged or found.missing or found.damaged_models:
        raise typer.Exit(EXIT_FAILED)


@runs.command(name="list")
def list_(folder: StoreFolder = None) -> None:
    """Show each run's id, time, study file and folder."""
    from histoaudit.api.housekeeping import list_runs, place_of_store

    lines = [
        f"{run.id}  {run.at.astimezone():%Y-%m-%d %H:%M}  {'finished' if run.finished else 'unfinished':10}  "
        + " -> ".join(filter(None, (run.study, run.folder)))
        if run.at
        else f"{run.id}  its record is damaged"
        for run in list_runs(folder)
    ]
    print("\n".join(lines) or f"The store {place_of_store(folder)} keeps no run.")


@runs.command()
def forget(
    run_id: Annotated[str, typer.Argument(metavar="ID", help="As 'runs list' shows it.")], folder: StoreFolder = None
) -> None:
    """Let gc remove what only this run needs. Its results' folder stays."""
    from histoaudit.api import forget_run

    forget_run(run_id, folder)
    print("Forgotten. 'histoaudit gc' removes what only it needed.")
