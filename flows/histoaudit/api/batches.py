"""Commands that turn each of several files into files of the same stem."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from histoaudit.core.errors import InputError
from histoaudit.core.files import require_file
from histoaudit.core.progress import Monitor, OnProgress

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")


def require_distinct_stems(paths: Sequence[Path], suffix: str) -> None:
    by_stem: dict[str, Path] = {}
    for path in paths:
        require_file(path)
        if (other := by_stem.setdefault(path.stem.casefold(), path)) is not path:
            raise InputError(
                f"{other} and {path} would both be written to {path.stem}{suffix}. Write them to different folders.",
                "repeated_slide",
            )


def each_file(
    paths: Sequence[Path], work: Callable[[Path, OnProgress], Result], folder: Path, step: str, monitor: Monitor | None
) -> list[Result]:
    """One bad file does not stop the others. At the end, an InputError names each that failed."""
    monitor = monitor or Monitor()
    monitor.begin(step, len(paths))
    done, failures = [], []
    for path in paths:
        on_progress = monitor.part(step)
        try:
            done.append(work(path, on_progress))
        except InputError as error:
            failures.append(error)
        on_progress(1, 1)
    if failures:
        finished = f"\nThe other {len(done)} are in {folder}." if done else ""
        raise InputError("\n".join(map(str, failures)) + finished, failures[0].reason)
    return done
