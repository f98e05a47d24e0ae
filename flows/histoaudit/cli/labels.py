"""The labels command."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def labels(
    mafs: Annotated[list[Path], typer.Argument(metavar="MAF...", help="Mutation annotation files, plain or gzipped.")],
    positive: Annotated[str, typer.Option(metavar="GENE", help="The gene of the positive class, such as KRAS.")],
    negative: Annotated[str, typer.Option(metavar="GENE", help="The gene of the negative class, such as EGFR.")],
    significant: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Count only these variants. Columns: gene, variant.")
    ] = None,
) -> None:
    """Label patients by their mutations, and print CSV: patient,label."""
    from histoaudit.api import label_mutations
    from histoaudit.study.spreadsheets import to_csv

    derived = label_mutations(mafs, positive=positive, negative=negative, significant=significant)
    sys.stdout.buffer.write(to_csv(derived.table))
    sys.stdout.flush()
    counts = ", ".join(f"{count} {gene}" for gene, count in derived.table["label"].value_counts().items())
    lines = [
        f"Patients with a row in the MAF: {derived.patients}",
        *(f"  {step.rule}: {step.lost} lost, {step.left} left" for step in derived.steps),
        f"Labelled: {counts or 'none'}.",
        *derived.notes,
    ]
    print("\n".join(lines), file=sys.stderr)
