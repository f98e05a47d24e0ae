"""The smallest study that gives all six services work."""

from pathlib import Path

import yaml

from histoaudit.phantom.cohort import TASKS, write_cohort


def write_study(folder: Path, patients: int = 16, epochs: int = 4) -> Path:
    """Random starting weights, so that nothing is downloaded."""
    study = write_cohort(folder, seed=1, internal_patients=patients, external_patients=0)
    spec = yaml.safe_load(study.read_text()) | {
        "tasks": {"tumour": TASKS["tumour"]},
        "models": [{"name": "shufflenet_v2", "weights": "random"}],
        "folds": 2,
        "training": {"epochs": epochs, "batch_size": 16},
        "sampling": {"masking_tiles": 1, "saliency_tiles": 1},
    }
    del spec["regions"]
    study.write_text(yaml.safe_dump(spec))
    return study
