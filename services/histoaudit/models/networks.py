"""The paper's four networks, as plain torchvision modules with one output."""

import copy
import itertools
import math
from collections.abc import Mapping
from typing import Protocol

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from histoaudit.core.errors import InputError
from histoaudit.imaging.arrays import RGB

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
HEAD = "fc"
BUILDERS = {
    "resnet18": torchvision.models.resnet18,
    "resnet34": torchvision.models.resnet34,
    "resnet50": torchvision.models.resnet50,
    "shufflenet_v2": torchvision.models.shufflenet_v2_x1_0,
}

Weights = Mapping[str, Tensor]


def _skeleton(architecture: str) -> nn.Module:
    """Built without values, so that nothing draws on torch's global generator."""
    with torch.device("meta"):
        network: nn.Module = BUILDERS[architecture](num_classes=1)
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


def trained_network(architecture: str, weights: Weights) -> nn.Module:
    network = _skeleton(architecture)
    network.load_state_dict(weights, assign=True)
    return network.eval()


def as_input(tiles: RGB | Tensor, device: torch.device) -> Tensor:
    """The one path from stored pixels to a classifier's input."""
    return standardised(as_pixels(tiles, device))


def as_pixels(tiles: RGB | Tensor, device: torch.device) -> Tensor:
    """Levels from 0 to 255 as NCHW, laid out channels-last."""
    return torch.as_tensor(tiles).to(device).permute(0, 3, 1, 2).float()


def standardised(pixels: Tensor) -> Tensor:
    mean, std = (255 * pixels.new_tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
    return (pixels - mean).div_(std)


class TileScorer(Protocol):
    device: torch.device

    def score(self, pixels: RGB) -> Tensor:
        """One logit for each tile."""


class Scorer(nn.Module):
    """A frozen copy of a network, with batch norm folded into its convolutions. Gives one logit per tile."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        super().__init__()
        network = copy.deepcopy(network).eval()
        _fold_batch_norms(network)
        layers = dict(network.named_children())
        head = layers.pop(HEAD)
        layers.pop("avgpool", None)
        assert isinstance(head, nn.Linear)
        self.trunk = nn.Sequential(*layers.values())  # ends at layer4 or conv5
        self.head = head
        self.device = device
        self.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def logits_of(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(features.mean(dim=(2, 3)))
        return logits[:, 0]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits_of(self.trunk(inputs))

    def score(self, pixels: RGB) -> Tensor:
        return self.forward(as_input(pixels, self.device))

    def silenced(self, inputs: Tensor, masks: Tensor) -> Tensor:
        """The logits with the stem's activations zeroed under `masks`, which is (tiles, height, width)."""
        pooling = next(place for place, layer in enumerate(self.trunk) if isinstance(layer, nn.MaxPool2d))
        # The stem has a stride of 2, and its units are centred on the even pixels.
        stem = self.trunk[:pooling](inputs) * ~masks[:, None, ::2, ::2]
        return self.logits_of(self.trunk[pooling:](stem))


def _fold_batch_norms(network: nn.Module) -> None:
    # In these four networks a batch norm is always registered right after the convolution that feeds it.
    for parent in list(network.modules()):
        for (name, layer), (next_name, next_layer) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(next_layer, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(layer, next_layer))
                setattr(parent, next_name, nn.Identity())
