"""Tiny encoders, and feature files laid out as each tool writes them."""

import json

import h5py
import numpy as np
import safetensors.torch
import torch

MEAN, STD = [0.7, 0.5, 0.6], [0.2, 0.3, 0.25]


def write_timm_encoder(folder, architecture="test_resnet", side_px=32, **arguments):
    """Seeded, untrained weights with a classifier, as timm publishes a model. Returns the network."""
    import timm

    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=3, **arguments).eval()
    inputs = {"input_size": [3, side_px, side_px], "mean": MEAN, "std": STD}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"architecture": architecture, "pretrained_cfg": inputs}))
    safetensors.torch.save_file(network.state_dict(), folder / "model.safetensors")
    return network


def write_clam(path, features, corners_level0):
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = np.asarray(features, np.float32), np.asarray(corners_level0, np.int32)
    return path


def write_trident(path, features, corners_level0, side_level0_px, encoder="uni_v1"):
    with h5py.File(write_clam(path, features, corners_level0), "a") as file:
        file["features"].attrs.update(name=path.stem, encoder=encoder)
        file["coords"].attrs.update(patch_size=side_level0_px // 2, patch_size_level0=side_level0_px, overlap=0)
        file["coords"].attrs.update(level0_magnification=40, target_magnification=20)
    return path


def write_stamp(path, features, corners_um, **attributes):
    with h5py.File(path, "w") as file:
        file["feats"], file["coords"] = np.asarray(features, np.float16), np.asarray(corners_um, np.float32)
        file.attrs.update(attributes)
    return path
