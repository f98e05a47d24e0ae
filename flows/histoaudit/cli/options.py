"""Options and exit statuses that the commands share."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_REQUIREMENT_UNMET = 1, 2, 3

Out = Annotated[Path, typer.Option(metavar="DIR", help="Folder for the results.")]
Share = Annotated[
    bool, typer.Option("--share", help="Also write DIR/shared, with pseudonyms for patients, slides and files.")
]
Archived = Annotated[bool, typer.Option("--archived", help="With --server: SLIDE is a name in the gateway's archive.")]
Require = Annotated[
    Literal["trustworthy", "not-deceptive"] | None, typer.Option(help="Exit with 3 unless every verdict meets this.")
]


def enforce(require: str | None, verdicts: Sequence[str]) -> None:
    unmet = {"trustworthy": set(verdicts) != {"trustworthy"}, "not-deceptive": "deceptive" in verdicts}
    if require and unmet[require]:
        print(f"--require {require} is not met.", file=sys.stderr)
        raise typer.Exit(EXIT_REQUIREMENT_UNMET)
