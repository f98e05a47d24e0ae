"""Runs the parts of the speed benchmark, and prints a table for each."""

import argparse
import importlib
import tempfile
import time
from pathlib import Path

from benchmarks.speed.harness import Row, Turn

PARTS = ("tiling", "training", "networks", "statistics", "audit", "scale")
HEADER = (
    "| Stage | Case | Threads | histoaudit | Peer | Times faster | Target | Equal output |\n"
    "|---|---|---|---|---|---|---|---|"
)


def cost(turn: Turn) -> str:
    return f"{turn.seconds:.3g} s" + (f", {turn.peak_bytes / 1e9:.2f} GB" if turn.peak_bytes else "")


def line(row: Row) -> str:
    target = "" if row.target is None else f"{row.target:.3g}" + (", **missed**" if row.ratio < row.target else "")
    cells = (row.stage, row.case, row.threads, cost(row.ours), f"{row.peer_name}: {cost(row.peer)}")
    return f"| {' | '.join(map(str, cells))} | {row.ratio:.3g} | {target} | {row.agreement} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"Some of: {', '.join(PARTS)}")
    for part in parser.parse_args().parts:
        started = time.perf_counter()
        print(f"\n{HEADER}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            for row in importlib.import_module(f"benchmarks.speed.{part}").rows(Path(scratch)):
                print(line(row), flush=True)
        print(f"\n{part} took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
