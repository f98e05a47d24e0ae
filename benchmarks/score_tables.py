"""Time and peak memory of `histoaudit scores`, report included, beside pandas with scikit-learn on the same file.

The peer gives one AUROC with no interval and no check, so it marks the cost of merely reading the table.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

PEER = (
    "import sys, pandas, sklearn.metrics; table = pandas.read_csv(sys.argv[1]); "
    "sklearn.metrics.roc_auc_score(table['label'], table['score'])"
)
CASES = {
    "1,000 patients": (1000, 1, False),
    "5 million tiles, one label a patient": (1000, 5000, False),
    "5 million tiles, a label for each": (1000, 5000, True),
}


def write_table(path: Path, patients: int, tiles: int, label_varies: bool) -> None:
    rng = np.random.default_rng(0)
    for first in range(0, patients, 50):  # in parts, since a child process starts with its parent's peak memory
        patient = np.repeat(np.arange(first, first + 50), tiles)
        label = (rng.random(len(patient)) < 0.4 if label_varies else patient % 2).astype(int)
        names = pd.Series([f"TCGA-{number % 13:02d}-{number:04d}" for number in range(first, first + 50)]).repeat(tiles)
        part = {
            "patient": names,
            "slide": names + "-01Z-00-DX1",
            "x": rng.integers(10**5, size=len(patient)),
            "label": label,
        }
        part |= {
            "score": rng.normal(label),
            "fold": patient % 5,
            "site": patient % 13,
            "age": 40 + patient * 7 % 450 / 10,
        }
        pd.DataFrame(part).to_csv(path, mode="a" if first else "w", header=not first, index=False)


def measure(*command: object) -> str:
    started = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def main() -> None:
    columns = [part for name in ("patient", "slide", "label", "score", "fold") for part in (f"--{name}", name)]
    options = [*columns, "--attribute", "site", "--attribute", "age", "--threshold", 0.5]
    print("| Table | histoaudit scores | pandas and one AUROC |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scores.csv")
        for name, shape in CASES.items():
            write_table(path, *shape)
            ours = measure(sys.executable, "-m", "histoaudit.cli", "scores", path, *options, "--out", folder)
            print(f"| {name} | {ours} | {measure(sys.executable, '-c', PEER, path)} |", flush=True)


if __name__ == "__main__":
    main()
