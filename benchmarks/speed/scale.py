"""Start-up, and how a run grows with its slides."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.harness import (
    CORES,
    HISTOAUDIT,
    Row,
    Turn,
    measure,
    whole_process,
)

HELP_LIMIT_S = 0.5
FEW_PATIENTS, MANY_PATIENTS = 16, 160


def rows(scratch: Path) -> Iterator[Row]:
    yield _help()
    yield _ten_times_the_slides(scratch)


def _help() -> Row:
    turn = measure(whole_process(lambda out: [*HISTOAUDIT, "--help"]), turns=5)
    limit = Turn(HELP_LIMIT_S, 0)
    return Row("Start-up", "`histoaudit --help`", len(CORES), turn, "The limit", limit, HELP_LIMIT_S / turn.seconds, 1)


def _ten_times_the_slides(folder: Path) -> Row:
    from benchmarks.chaos.study import write_study

    def run(patients: int) -> Turn:
        study = write_study(folder / str(patients), patients, epochs=2)
        return measure(whole_process(lambda out: [*HISTOAUDIT, "run", study, "--out", out]), turns=1)

    few, many = run(FEW_PATIENTS), run(MANY_PATIENTS)
    memory = many.peak_bytes / few.peak_bytes
    return Row(
        "Ten times the slides",
        f"`histoaudit run` on {MANY_PATIENTS} phantom slides",
        len(CORES),
        many,
        f"{FEW_PATIENTS} slides",
        few,
        few.seconds / many.seconds,
        1 / 11,
        f"{many.seconds / few.seconds:.1f} times the time, and {memory:.2f} times the memory "
        f"(at most 1.5{', **missed**' if memory > 1.5 else ''})",
    )
