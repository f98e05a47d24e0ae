"""One step of training a network. It needs only torch and numpy, so that it can be timed on a bare GPU host."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from histoaudit.imaging.arrays import RGB
from histoaudit.models.feeding import EncodedImages, Load, decoded_on_device, decoded_on_host
from histoaudit.models.networks import as_input
from histoaudit.models.passes import Pass, first_that_agrees

MAX_DECODER_LEVELS = 4  # the mean difference within a tile; decoders enlarge JPEG's colour planes differently
CHECKED_AT_A_TIME = 16


class Learner:
    def __init__(self, network: nn.Module, learning_rate: float, device: torch.device) -> None:
        self.network, self._device = network, device
        network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.optimiser = torch.optim.Adam(network.parameters(), lr=learning_rate, fused=True)
        # bfloat16 has float32's range, so no loss is scaled. GPUs before Ampere would only emulate it.
        self.mixed_precision = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)

    def step(self, tiles: Tensor, labels: NDArray[np.bool_], flips: NDArray[np.bool_]) -> None:
        """`tiles` are bytes on the device: (tiles, height, width, channels)."""
        self.optimiser.zero_grad()
        inputs = as_input(flipped(tiles, flips), self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self.mixed_precision):
            logits = self.network(inputs)[:, 0]
        binary_cross_entropy_with_logits(logits.float(), _beside(tiles, labels).float()).backward()
        self.optimiser.step()


def quickest_load(images: EncodedImages, decode: Callable[[bytes], RGB], device: torch.device) -> Load:
    """By the GPU's decoder, if it has one that gives nearly the CPU's pixels."""

    def by(name: str, load: Load) -> Pass[Tensor]:
        return Pass(name, load, lambda tiles, _: tiles.cpu(), device, CHECKED_AT_A_TIME)

    def agree(quick: list[Tensor], exact: list[Tensor]) -> bool:
        gaps = ((found.float() - expected).abs().mean((1, 2, 3)) for found, expected in zip(quick, exact, strict=True))
        return all(each.max() < MAX_DECODER_LEVELS for each in gaps)

    quick = [by("decoded on the device", load)] if (load := decoded_on_device(images, device)) else []
    exact = by("decoded on the CPU", decoded_on_host(images, decode, device))
    return first_that_agrees(quick, exact, len(images), agree).load


def flipped(tiles: Tensor, flips: NDArray[np.bool_]) -> Tensor:
    """`flips` says for each tile whether to flip it vertically, and whether horizontally."""
    for axis, chosen in enumerate(_beside(tiles, flips).unbind(1), start=1):
        tiles = torch.where(chosen.view(-1, 1, 1, 1), tiles.flip(axis), tiles)
    return tiles


def _beside(tiles: Tensor, values: NDArray[np.bool_]) -> Tensor:
    """A blocking copy would make the host wait for the GPU's last step."""
    return torch.tensor(values).to(tiles.device, non_blocking=True)
