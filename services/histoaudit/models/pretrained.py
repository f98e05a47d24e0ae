"""Fetches the weights that training starts from, as safetensors. A failure is never made up for with random ones."""

from pathlib import Path

import safetensors.torch
import torch
import torchvision

from histoaudit.core.errors import InputError
from histoaudit.models.hub import hub_file
from histoaudit.models.networks import Weights, backbone_of

# torchvision's ImageNet V1 weights, which the paper used. Its present default for ResNet-50 is different.
HUB_REPOSITORIES = {name: f"timm/{name}.tv_in1k" for name in ("resnet18", "resnet34", "resnet50")}
SHUFFLENET_URL = torchvision.models.ShuffleNet_V2_X1_0_Weights.IMAGENET1K_V1.url


def imagenet_weights(architecture: str) -> bytes:
    source = HUB_REPOSITORIES.get(architecture, SHUFFLENET_URL)
    try:
        if architecture in HUB_REPOSITORIES:
            weights: Weights = safetensors.torch.load_file(hub_file(source, "model.safetensors"))
        else:
            weights = torch.hub.load_state_dict_from_url(source, progress=False, check_hash=True, weights_only=True)
    except Exception as error:  # each download library has errors of its own
        raise InputError(
            f"The ImageNet weights of {architecture} could not be downloaded from {source} "
            f"({type(error).__name__}). Fetch them elsewhere and name the file in the study: "
            f"models: [{{name: {architecture}, weights: FILE, trained_on: none}}].",
            "weights_unavailable",
        ) from error
    return safetensors.torch.save(backbone_of(architecture, weights, source))


def weights_from_file(architecture: str, path: Path) -> bytes:
    return safetensors.torch.save(backbone_of(architecture, read_tensors(path), str(path)))


def starting_weights(architecture: str, path: Path | None) -> bytes:
    return weights_from_file(architecture, path) if path else imagenet_weights(architecture)


def read_tensors(path: Path, *within: str) -> dict[str, torch.Tensor]:
    """A state dict, which a checkpoint may hold under one of the keys `within`."""
    weights: object
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # by content: a hub cache links to files without a suffix
        if is_safetensors:
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # on a file of another kind, the unpickler fails in any way at all
        weights = None
    if isinstance(weights, dict):
        weights = next((weights[key] for key in within if key in weights), weights)
    if not isinstance(weights, dict) or not all(isinstance(value, torch.Tensor) for value in weights.values()):
        raise InputError(
            f"{path}: is not a file of plain tensors, and pickled code is never run. Save the network's "
            "state_dict() with safetensors or torch.save.",
            "wrong_weights",
        )
    return weights
