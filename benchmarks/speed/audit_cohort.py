"""Slides of real breast tissue with labelled tiles, and a ResNet-18 that was fitted to other patients.

Each patient's slide is a mosaic of their own labelled regions, shifted, turned and mirrored.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from benchmarks.speed.harness import SHARED_DATA
from benchmarks.speed.plain_audit import MEAN, MPP, STD, TILE_PX, as_batch, normaliser
from histoaudit.phantom.files import write_svs

BREAST = SHARED_DATA / "breast"
SIDE_TILES, MAX_SHIFT_PX = 8, 16
INTERNAL_PATIENTS, EXTERNAL_PATIENTS = 48, 20


def write_cohort(folder: Path) -> None:
    rng = np.random.default_rng(0)
    regions = pd.read_csv(BREAST / "regions.csv").merge(pd.read_csv(BREAST / "slides.csv"))
    patients = regions.drop_duplicates("patient")
    tested = pd.concat(
        patients[patients["cohort"] == cohort].sample(count, random_state=rng)
        for cohort, count in (("internal", INTERNAL_PATIENTS), ("external", EXTERNAL_PATIENTS))
    )
    tested = tested.assign(slide=tested["patient"] + ".svs")[["slide", "patient", "cohort", "site"]]
    tested.to_csv(folder / "slides.csv", index=False)
    mosaics = [
        _write_slide(folder / f"{name}.svs", regions[regions["patient"] == name], rng) for name in tested["patient"]
    ]
    pd.concat(mosaics).to_csv(folder / "regions.csv", index=False)
    others = regions[(regions["cohort"] == "internal") & ~regions["patient"].isin(tested["patient"])]
    _write_model(folder / "model.pt", others, rng)


def write_study(folder: Path, name: str, **sampling: int) -> Path:
    model = {"name": "given", "torchvision": "resnet18", "weights": "model.pt", "layer": "layer4", "output": "logit"}
    study = {
        "slides": "slides.csv",
        "regions": "regions.csv",
        "tiles": {"size_px": TILE_PX, "mpp": MPP},
        "models": [model | {"mean": MEAN, "std": STD, "stain": "macenko", "trained_on": "none"}],
        "sampling": sampling,
        "tasks": {
            "tumour": {
                "label": {"from": "regions", "column": "tissue", "positive": "tumour"},
                "attributes": ["site"],
                "relies_on": "nuclei",
            }
        },
    }
    (folder / name).write_text(yaml.safe_dump(study))
    return folder / name


def _crop(region, rng: np.random.Generator) -> np.ndarray:
    field = np.pad(Image.open(BREAST / region.slide), [(MAX_SHIFT_PX,) * 2] * 2 + [(0, 0)], "symmetric")
    x, y = rng.integers(2 * MAX_SHIFT_PX, size=2) + np.array([region.x, region.y])
    return np.rot90(field[y : y + TILE_PX, x : x + TILE_PX], rng.integers(4))[:: rng.choice([-1, 1])]


def _write_slide(path: Path, regions: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    drawn = regions.sample(SIDE_TILES**2, replace=True, random_state=rng)
    tiles = np.array([_crop(region, rng) for region in drawn.itertuples()])
    write_svs(path, np.vstack([np.hstack(row) for row in np.split(tiles, SIDE_TILES)]), MPP)
    y, x = TILE_PX * np.array(np.divmod(np.arange(len(drawn)), SIDE_TILES))
    return drawn[["width", "height", "tissue"]].assign(slide=path.name, x=x, y=y)


def _write_model(path: Path, regions: pd.DataFrame, rng: np.random.Generator) -> None:
    import safetensors.torch
    import torch
    import torchvision
    from sklearn.linear_model import LogisticRegression

    from histoaudit.models.hub import hub_file

    network, normalise = torchvision.models.resnet18().eval(), normaliser()
    network.load_state_dict(safetensors.torch.load_file(hub_file("timm/resnet18.tv_in1k", "model.safetensors")))
    network.fc = torch.nn.Identity()
    with torch.no_grad():
        features = network(as_batch([normalise(_crop(region, rng).copy()) for region in regions.itertuples()]))
        head = LogisticRegression(alpha=100, max_iter=500).fit(features, regions["tissue"] == "tumour")
        network.fc = torch.nn.Linear(features.shape[1], 1)
        network.fc.load_state_dict({"weight": torch.tensor(head.coef_), "bias": torch.tensor(head.intercept_)})
    torch.save(network.state_dict(), path)
