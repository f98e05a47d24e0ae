"""Runs the parts of the speed benchmark. It fails if an output differs from its peer's, but not on a missed target."""

import argparse
import importlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.calibration.publish import fill_in, table
from benchmarks.speed.harness import ROOT, Row, Turn

PARTS = ("tiling", "networks", "scoring", "training", "statistics", "audit", "scale")
LONG_PARTS = ("sampling", "fan_out")  # they have no peer, and run only when named
HEADINGS = ("Stage", "Case", "Cores", "histoaudit", "Peer", "Ratio", "Target", "Equal output")
PAGE = ROOT / "docs" / "performance.md"


def cost(turn: Turn) -> str:
    seconds = f"{turn.seconds:.3g}" if turn.seconds < 100 else f"{turn.seconds:,.0f}"
    return f"{seconds} s" + (f", {turn.peak_bytes / 1e9:.2f} GB" if turn.peak_bytes else "")


def cells(row: Row) -> tuple[object, ...]:
    target = "" if row.target is None else f"{row.target:.3g}" + (", **missed**" if row.ratio < row.target else "")
    peer = f"{row.peer_name}: {cost(row.peer)}"
    return row.stage, row.case, row.threads, cost(row.ours), peer, f"{row.ratio:.3g}", target, row.agreement


def run_part(part: str) -> str:
    started, rows = time.perf_counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        for row in importlib.import_module(f"benchmarks.speed.{part}").rows(Path(scratch)):
            rows.append(cells(row))
            print(*rows[-1], sep=" | ", flush=True)
    print(f"{part} took {time.perf_counter() - started:.0f} s.\n", flush=True)
    return table(HEADINGS, rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"some of: {', '.join(PARTS + LONG_PARTS)}")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    options, status = parser.parse_args(), 0
    print(*HEADINGS, sep=" | ")
    for part in options.parts:
        try:
            measured = run_part(part)
        except Exception:  # the other parts are still worth their minutes
            traceback.print_exc()
            status = 1
            continue
        if options.write:
            fill_in({part: measured}, PAGE)
    return status


if __name__ == "__main__":
    sys.exit(main())
