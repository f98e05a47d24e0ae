"""Small models as other people would hand them over, and colon fields to audit them on."""

import runpy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from tests.support.needs import shared

SIZE_PX = 56
MEAN, STD = [0.7, 0.5, 0.7], [0.2, 0.25, 0.15]
NETWORK = """
from torch import nn
from torch.nn import functional


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.relu = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.stage, self.drop, self.head = nn.Conv2d(8, 16, 3, 2), nn.Dropout(0.1), nn.Linear(16, 2)

    def forward(self, x):
        x = functional.relu(self.stage(self.relu(self.norm(self.stem(x)))), inplace=True)
        return self.head(self.drop(x.mean(dim=(2, 3)).view(len(x), -1)))
"""
FACTORY = """
from pathlib import Path

import torch
from layers import Small


def build():
    network = Small()
    network.load_state_dict(torch.load(Path(__file__).with_name("small.pth")))
    return network


def untrained():
    return Small()
"""
CARD = {"output": "logit", "classes": ["benign", "tumour"], "mean": MEAN, "std": STD, "trained_on": "training.csv"}
FORMS = {
    "factory": {"factory": "my_model.py:build"},
    "export": {"file": "small.pt2"},
    "torchscript": {"file": "small.pt", "batch_size": 2},
    "onnx": {"file": "small.onnx"},
}
TISSUE = {"label": {"from": "slides", "column": "tissue", "positive": "tumour"}, "attributes": ["site"]}


def colon_patients():
    """One field for each, in a seeded order."""
    slides = pd.read_csv(shared("colon/slides.csv")).drop_duplicates("patient").sample(frac=1, random_state=0)
    files = {name: [str(shared("colon") / each) for each in slides[name]] for name in ("slide", "gland_mask")}
    return slides.assign(**files).reset_index(drop=True)


def inputs_of(path, corners):
    """Cut and normalised without histoaudit."""
    pixels = np.asarray(Image.open(path).convert("RGB")) / 255
    tiles = np.stack([pixels[y : y + SIZE_PX, x : x + SIZE_PX] for x, y in corners])
    return torch.tensor((tiles - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


def small_network(folder):
    network = runpy.run_path(str(folder / "layers.py"), run_name="layers")["Small"]()
    network.load_state_dict(torch.load(folder / "small.pth"))
    return network.eval()


def write_study(folder, models, name="study.yaml", tasks=None, **changes):
    study = {
        "slides": "slides.csv",
        "tiles": {"size_px": SIZE_PX, "mpp": 2.0},
        "sampling": {"masking_tiles": 2, "saliency_tiles": 1},
        "models": models,
        "tasks": tasks or {"tissue": TISSUE},
    }
    (folder / name).write_text(yaml.safe_dump(study | changes, sort_keys=False))
    return folder / name


@pytest.fixture(scope="session")
def handed_over(tmp_path_factory):
    """A folder with one network, trained on 120 patients, in every form; and a table of 48 others."""
    folder, patients = tmp_path_factory.mktemp("given"), colon_patients()
    fields, tested = pd.read_csv(shared("colon/slides.csv")), patients[120:168]
    training = fields[fields["patient"].isin(patients["patient"][:120])]
    training[["patient"]].to_csv(folder / "training.csv", index=False)
    tested.assign(site=["A", "B"] * 24, cohort=["internal"] * 40 + ["later"] * 8).to_csv(
        folder / "slides.csv", index=False
    )
    (folder / "layers.py").write_text(NETWORK)
    (folder / "my_model.py").write_text(FACTORY)
    inputs = torch.cat(
        [inputs_of(shared("colon") / path, [(at, at) for at in range(0, 224, SIZE_PX)]) for path in training["slide"]]
    )
    labels = torch.tensor((training["tissue"] == "tumour").to_numpy()).long().repeat_interleave(4)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = runpy.run_path(str(folder / "layers.py"), run_name="layers")["Small"]()
        optimiser = torch.optim.Adam(network.parameters(), 0.01)
        for rows in torch.randint(len(inputs), (1000, 32)):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimiser.step()
    torch.save(network.eval().state_dict(), folder / "small.pth")
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(network, (inputs[:3].clone(),))  # of a fixed batch size, as most are
        torch.export.save(program, folder / "small.pt2")
        torch.jit._trace.trace(network, inputs[:2]).save(folder / "small.pt")
        torch.onnx.export(program, f=folder / "small.onnx", verbose=False)
    return folder
