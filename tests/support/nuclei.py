"""Real nuclei, small segmenters, and TIAToolbox's HoVer-Net as an oracle."""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from histoaudit.api import train_segmenter
from histoaudit.imaging.nuclei import Example, Nuclei
from tests.support.needs import absent, shared

CONSEP_TYPES = ["other", "inflammatory", "epithelial", "spindle"]
DISC_TYPES = ["large", "small"]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def consep(name, side_px=1000):
    pixels, instances, kinds = (
        np.array(Image.open(shared(f"nuclei/consep/{folder}/{name}.{suffix}")))[:side_px, :side_px]
        for folder, suffix in (("images", "jpg"), ("instances", "png"), ("types", "png"))
    )
    return Example(name, pixels, 0.25, Nuclei.of(instances, kinds))


def tiatoolbox_hovernet():
    """Its own module, unchanged. The rest of the package, with its forty dependencies, is not loaded."""
    root = Path(sys.prefix, "oracles", "tiatoolbox")
    if not root.exists():
        absent(f"{root} is absent; 'make install' puts it there")
    stand_ins = {name: mock.Mock() for name in ("dask", "dask.array", "tiatoolbox.utils", "tiatoolbox.utils.misc")}
    stand_ins["tiatoolbox.models.models_abc"] = types.SimpleNamespace(ModelABC=torch.nn.Module)
    for name in ("tiatoolbox", "tiatoolbox.models", "tiatoolbox.models.architecture"):
        stand_ins[name] = types.ModuleType(name)
        stand_ins[name].__path__, stand_ins[name].logger = [str(root.parent / name.replace(".", "/"))], mock.Mock()
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module("tiatoolbox.models.architecture.hovernet").HoVerNet
    finally:
        for name in stand_ins:
            del sys.modules[name]


def unsettle(network, seed=0):
    """Gives every batch norm values of its own, so that one in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values, low in (
                (module.weight, 0.8),
                (module.running_var, 0.3),
                (module.bias, -0.2),
                (module.running_mean, -0.2),
            ):
                values.data.uniform_(low, low + 0.4, generator=generator)
    return network.eval()


def discs(seed, side_px=384, tries=69):
    """Large pale nuclei and small dark ones on pink, at 0.25 um. Some touch."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((side_px, side_px))
    numbers, kinds = np.zeros((side_px, side_px), np.int32), np.zeros((side_px, side_px), np.uint8)
    pixels = np.full((side_px, side_px, 3), (225, 150, 190), float)
    for number in range(1, tries + 1):
        kind, centre = rng.integers(1, 3), rng.integers(side_px, size=2)
        radius, colour = ((18, (120, 80, 170)), (11, (55, 30, 105)))[kind - 1]
        depth = radius - np.hypot(y - centre[0], x - centre[1])
        if not numbers[depth > 1].any():
            numbers[depth > 0], kinds[depth > 0], pixels[depth > 0] = number, kind, colour
    noisy = rng.normal(pixels, 6).clip(0, 255).astype(np.uint8)
    return Example(str(seed), noisy, 0.25, Nuclei.of(numbers, kinds))


def disc_table(folder, seeds, split="train"):
    lines = ["file,mpp,split,instances,types"]
    for seed in seeds:
        example = discs(seed)
        nuclei = example.nuclei
        for name, image in (
            ("image", example.pixels),
            ("instances", nuclei.instances.astype(np.uint16)),
            ("types", nuclei.type_map),
        ):
            Image.fromarray(image).save(folder / f"{seed}_{name}.png")
        lines.append(f"{seed}_image.png,0.25,{split},{seed}_instances.png,{seed}_types.png")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


@pytest.fixture(scope="session")
def light_segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    train_segmenter([disc_table(folder, range(4))], folder / "discs.safetensors", types=DISC_TYPES, steps=120)
    return folder / "discs.safetensors"
