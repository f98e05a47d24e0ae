"""The watershed and a trained segmenter on three public sets of marked nuclei, as Markdown tables."""

import argparse
import tempfile
from pathlib import Path

from histoaudit.api import evaluate_segmenter

DATA = Path(__file__).parents[2] / "shared" / "data"
CONSEP_TYPES = ["other", "inflammatory", "epithelial", "spindle"]
MONUSAC_TYPES = dict.fromkeys(("Lymphocyte", "Macrophage"), "inflammatory")
NOMINAL_40X_MPP = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a segmenter trained on CoNSeP's training split")
    models = {"watershed": None, "light": parser.parse_args().model}
    with tempfile.TemporaryDirectory() as folder:
        outlines = sorted((DATA / "slides").glob("TCGA-5P-*.xml"))
        (monusac := Path(folder, "monusac.csv")).write_text(
            "file,instances\n" + "".join(f"{path.with_suffix('.svs')},{path}\n" for path in outlines)
        )
        sets = {
            "CoNSeP, test split": (DATA / "nuclei/consep/index.csv", {"types": CONSEP_TYPES}),
            "MoNuSeg": (DATA / "nuclei/monuseg/index.csv", {"split": "all", "slide_mpp": NOMINAL_40X_MPP}),
            "MoNuSAC": (monusac, {"renamed": MONUSAC_TYPES}),
        }
        results = {
            (name, label): evaluate_segmenter([table], model=model, **options)
            for name, (table, options) in sets.items()
            for label, model in models.items()
        }
    print("| Images | Segmenter | True nuclei | Found | Dice | AJI | PQ |\n|---|---|---|---|---|---|---|")
    for (name, label), each in results.items():
        counts = f"{name} ({len(each.images)}) | {label} | {each.true_nuclei} | {each.found_nuclei}"
        print(f"| {counts} | {each.dice:.3f} | {each.aji:.3f} | {each.pq:.3f} |")
    print("\n| Images | Type | True nuclei | Found | F1 | F1 among matched nuclei |\n|---|---|---|---|---|---|")
    for (name, _), each in results.items():
        for row in each.types:
            matched = "" if row.f1_of_matched is None else f"{row.f1_of_matched:.2f}"
            print(
                f"| {name} | {row.type.lower()} | {row.true_nuclei} | {row.found_nuclei} | {row.f1:.2f} | {matched} |"
            )


if __name__ == "__main__":
    main()
