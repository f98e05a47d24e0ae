"""Writes measured tables into docs/calibration.md, and says whether the targets were met."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "calibration.md"


@dataclass(frozen=True)
class Target:
    quantity: str
    wanted: str
    measured: str
    met: bool


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def publish(part: str, targets: Sequence[Target], tables: dict[str, str], write: bool) -> int:
    """Prints the tables and returns the exit status."""
    rows = [(each.quantity, each.wanted, each.measured, "yes" if each.met else "**no**") for each in targets]
    tables = {f"{part} targets": table(["Quantity", "Target", "Measured", "Met"], rows), **tables}
    print(*tables.values(), sep="\n\n")
    if write:
        fill_in(tables)
    return int(not all(each.met for each in targets))


def fill_in(tables: dict[str, str], path: Path = PAGE) -> None:
    """Replaces what stands between each table's markers."""
    page = path.read_text()
    for name, text in tables.items():
        before, after = page.split(start := f"<!-- {name} -->\n")
        page = f"{before}{start}\n{text}\n\n{after[after.index('<!-- end -->') :]}"
    path.write_text(page)
