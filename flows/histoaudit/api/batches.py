"""Commands that turn each of several files into files of the same stem."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.places import Address, stem_of
from histoaudit.core.progress import Monitor, OnProgress
from histoaudit.core.slide_files import find_slide

PathLike = str | os.PathLike[str]


def require_slide(address: Address) -> None:
    """Only that it exists. What else is wrong with it is said when its turn comes."""
    try:
        find_slide(address)
    except SlideError as error:
        if error.reason == "missing_file":
            raise InputError(f"{address}: {error}", error.reason) from None


def require_distinct_stems(paths: Sequence[Address], suffix: str, must_exist: bool = True) -> None:
    by_stem: dict[str, int] = {}
    for number, path in enumerate(paths):
        if must_exist:
            require_slide(path)
        if (other := by_stem.setdefault(stem_of(path).casefold(), number)) != number:
            raise InputError(
                f"{paths[other]} and {path} would both be written to {stem_of(path)}{suffix}. Write them to "
                "different folders.",
                "repeated_slide",
            )


def each_file[Result](
    paths: Sequence[Address],
    work: Callable[[Address, OnProgress], Result],
    folder: Path,
    step: str,
    monitor: Monitor | None,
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
