"""Writes measured tables into docs/calibration.md, and says whether the targets were met."""

import re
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
    """Replaces what stands between each table's markers. Returns the exit status."""
    rows = [(each.quantity, each.wanted, each.measured, "yes" if each.met else "**no**") for each in targets]
    tables = {f"{part} targets": table(["Quantity", "Target", "Measured", "Met"], rows), **tables}
    print(*tables.values(), sep="\n\n")
    if write:
        page = PAGE.read_text()
        for name, text in tables.items():
            before, _, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)", page)
            page = f"{before}{text}\n{after}"
        PAGE.write_text(page)
    return int(not all(each.met for each in targets))
