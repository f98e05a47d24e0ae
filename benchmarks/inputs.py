"""How quickly files past a limit are refused under a memory cap, and how long `check` takes on 5,000 slides."""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from histoaudit.core.errors import InputError
from histoaudit.phantom.files import write_imagescope
from tests.support.hostile_files import PARSERS, PAST_A_LIMIT, write

SAMPLE_SLIDE = Path(__file__).parents[2] / "shared" / "data" / "slides" / "CMU-1-Small-Region.svs"
CAP_BYTES = 2 * 10**9
OUTLINE_VERTICES = 2000
STUDY = """slides: slides.csv
tiles: {size_px: 128}
tasks:
  tumour: {label: {from: annotation, positive: Tumor}, attributes: [site], relies_on: nuclei}
  driver: {label: {from: slides, column: driver}, within: Tumor, attributes: [site], relies_on: nuclei}
"""


def refusal_s(path: Path) -> float:
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    started = time.perf_counter()
    try:
        PARSERS[path.name][0](path)
    except InputError:
        return time.perf_counter() - started
    raise SystemExit(f"{path.name} was not refused.")


def limits(folder: Path) -> None:
    print("| File | Seconds to refuse it, under a cap of 2 GB |\n|---|---|")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for case, (name, make, _) in PAST_A_LIMIT.items():
            print(f"| {case} | {pool.apply(refusal_s, [write(name, make(), folder)]):.2f} |", flush=True)


def large_cohort(folder: Path, slides: int) -> None:
    """Hard links to one real slide, so each is opened anew, and `check` also reports them all as copies."""
    (folder / "0.svs").write_bytes(SAMPLE_SLIDE.read_bytes())
    angles = np.linspace(0, 2 * np.pi, OUTLINE_VERTICES, endpoint=False)
    outline = (1200, 1700) + (300 + 30 * np.sin(40 * angles))[:, None] * np.c_[np.cos(angles), np.sin(angles)]
    write_imagescope(folder / "0.xml", {"Tumor": ([outline], [])}, 0.499)
    rows = ["slide,annotation,patient,site,driver,cohort"]
    for number in range(slides):
        for suffix in (".svs", ".xml") if number else ():
            os.link(folder / f"0{suffix}", folder / f"{number}{suffix}")
        rows.append(f"{number}.svs,{number}.xml,p{number},{number % 7},{number % 2},{'far' * (number % 5 == 0)}")
    (folder / "slides.csv").write_text("\n".join(rows))
    (folder / "study.yaml").write_text(STUDY)
    command = [Path(sys.executable).with_name("histoaudit"), "check", folder / "study.yaml", "--out", folder / "out"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if (folder / "out" / "check.json").read_text().count('"best_verdict": "trustworthy"') != 2:
        raise SystemExit(f"check did not look at both tasks (status {status}).")
    print(
        f"\ncheck of {slides:,} annotated slides: {time.perf_counter() - started:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=5000)
    with tempfile.TemporaryDirectory() as folder:
        limits(Path(folder))
        large_cohort(Path(folder), parser.parse_args().slides)


if __name__ == "__main__":
    main()
