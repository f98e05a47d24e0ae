"""The paper's four networks, as plain torchvision modules with one output."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from histoaudit.core.errors import InputError
from histoaudit.imaging.arrays import RGB
from histoaudit.models.frozen import FrozenNetwork

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HEAD = "fc"
ARCHITECTURES = {  # and their names in torchvision
    "resnet18": "resnet18",
    "resnet34": "resnet34",
    "resnet50": "resnet50",
    "shufflenet_v2": "shufflenet_v2_x1_0",
}

Weights = Mapping[str, Tensor]


def _skeleton(architecture: str) -> nn.Module:
    """Built without values, so that nothing draws on torch's global generator."""
    import torchvision  # takes seconds, and scoring does without it

    with torch.device("meta"):
        network: nn.Module = torchvision.models.get_model(ARCHITECTURES[architecture], num_classes=1)
    return network


def new_network(architecture: str, backbone: Weights | None, generator: torch.Generator) -> nn.Module:
    """A network with a new head, on the given backbone or on a random one."""
    network = _skeleton(architecture).to_empty(device="cpu")
    head = network.get_submodule(HEAD)
    for parameter in head.parameters():
        bound = 1 / math.sqrt(head.get_parameter("weight").shape[1])
        nn.init.uniform_(parameter, -bound, bound, generator=generator)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
        elif isinstance(module, nn.Conv2d) and backbone is None:
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu", generator=generator)
    if backbone is not None:
        network.load_state_dict({**network.state_dict(), **backbone_of(architecture, backbone, "The weights")})
    return network


def backbone_of(architecture: str, weights: Weights, source: str) -> dict[str, Tensor]:
    """All tensors but the head's. Anything else that is missing or extra is an error, never left random."""

    def in_backbone(name: str) -> bool:
        return not name.startswith(f"{HEAD}.") and not name.endswith("num_batches_tracked")

    expected = {name: value.shape for name, value in _skeleton(architecture).state_dict().items() if in_backbone(name)}
    found = {name: value for name, value in weights.items() if in_backbone(name)}
    wrong = sorted(expected.keys() ^ found.keys()) or [name for name in found if found[name].shape != expected[name]]
    if wrong:
        raise InputError(
            f"{source}: not a torchvision state dict of {architecture} ({len(wrong)} tensors do not fit, such "
            f"as '{wrong[0]}'). Give the weights of that architecture.",
            "wrong_weights",
        )
    return {name: value.float().contiguous() for name, value in found.items()}


def as_input(tiles: RGB | Tensor, device: torch.device) -> Tensor:
    """The one path from stored pixels to a classifier's input."""
    return standardised(as_pixels(tiles, device))


def as_pixels(tiles: RGB | Tensor, device: torch.device) -> Tensor:
    """Levels from 0 to 255 as NCHW, laid out channels-last."""
    return torch.as_tensor(tiles).to(device).permute(0, 3, 1, 2).float()


def standardised(pixels: Tensor) -> Tensor:
    # Whole rows of them, since torch is several times slower in runs of three values.
    width = pixels.shape[-1]
    mean, std = (255 * pixels.new_tensor(each).repeat(width, 1).T[:, None] for each in (IMAGENET_MEAN, IMAGENET_STD))
    return (pixels - mean).div_(std)


class TileScorer(Protocol):
    device: torch.device
    is_thread_safe: bool
    gives_logits: bool  # rather than probabilities, which half precision rounds to 1 from a logit of 8.3

    def score(self, pixels: RGB | Tensor) -> Tensor:
        """One logit for each tile."""


class Scorer:
    """A frozen copy of a network, or of its weights. Gives one logit per tile."""

    is_thread_safe = gives_logits = True

    def __init__(self, network: nn.Module | Weights, device: torch.device) -> None:
        self.network = FrozenNetwork(network.state_dict() if isinstance(network, nn.Module) else network, device)
        self.device = device

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)[:, 0]

    def score(self, pixels: RGB | Tensor) -> Tensor:
        return self(as_input(pixels, self.device))

    def silenced(self, inputs: Tensor, masks: Tensor) -> Tensor:
        """The logits with the stem's activations zeroed under `masks`, which is (tiles, height, width)."""
        # The stem has a stride of 2, and its units are centred on the even pixels.
        stem = self.network.stem(inputs) * ~masks[:, None, ::2, ::2]
        return self.network.head(self.network.stages(stem))[:, 0]
