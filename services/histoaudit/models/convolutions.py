"""Convolutions whose weights no longer change, each by the quickest way that keeps fp32."""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from histoaudit.models.onednn import FusedConvolution
from histoaudit.models.winograd import Winograd

WINOGRAD_CHANNELS = range(64, 385)  # with fewer it gains nothing; with more, its fourfold weights fill the memory
WINOGRAD_MIN_SIDE = 4
HAS_ONEDNN = torch.backends.mkldnn.is_available()  # not on macOS


@dataclass
class Convolution:
    weight: Tensor
    bias: Tensor
    stride: int
    padding: int
    groups: int = 1
    relu: bool = False

    def __post_init__(self) -> None:
        self.weight, self.bias = self.weight.detach().to(memory_format=torch.channels_last), self.bias.detach()

    def __call__(self, inputs: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """The shortcut is added before the ReLU."""
        is_cpu_fp32 = HAS_ONEDNN and inputs.is_cpu and not torch.is_autocast_enabled("cpu")
        if is_cpu_fp32 and not inputs.requires_grad:
            return (self._winograd if self._suits_winograd(inputs) else self._fused)(inputs, shortcut)
        outputs: Tensor
        if is_cpu_fp32 and self._suits_winograd(inputs):
            outputs = _WithQuickGradient.apply(inputs, self._direct, self._winograd_backwards)
        else:
            outputs = self._direct(inputs)
        if shortcut is not None:
            outputs += shortcut
        return outputs.relu_() if self.relu else outputs

    def _direct(self, inputs: Tensor) -> Tensor:
        return nn.functional.conv2d(inputs, self.weight, self.bias, self.stride, self.padding, 1, self.groups)

    def _suits_winograd(self, inputs: Tensor) -> bool:
        """Whatever the batch, so that a tile always takes the same way."""
        is_plain = (*self.weight.shape[2:], self.stride, self.padding, self.groups) == (3, 3, 1, 1, 1)
        has_width = all(channels in WINOGRAD_CHANNELS for channels in self.weight.shape[:2])
        return is_plain and has_width and min(inputs.shape[2:]) >= WINOGRAD_MIN_SIDE

    @functools.cached_property
    def _winograd(self) -> Winograd:
        return Winograd(self.weight, self.bias, self.relu)

    @functools.cached_property
    def _winograd_backwards(self) -> Winograd:
        return Winograd(self.weight.transpose(0, 1).flip(2, 3), self.weight.new_zeros(self.weight.shape[1]), False)

    @functools.cached_property
    def _fused(self) -> FusedConvolution:
        return FusedConvolution(self.weight, self.bias, self.stride, self.padding, self.groups, self.relu)


class _WithQuickGradient(torch.autograd.Function):
    """The forward pass stays direct: more rounding would flip more ReLUs, and each flip changes a saliency map."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, direct: Callable[[Tensor], Tensor], backwards: Winograd) -> Tensor:
        context.backwards = backwards
        return direct(inputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return context.backwards(gradients[0]), None, None


def with_quick_convolutions(network: nn.Module) -> nn.Module:
    """A copy for scoring. Its own code still runs, but on tensors laid out channels-last, which `view` may refuse."""
    shared = {id(each): each for each in itertools.chain(network.parameters(), network.buffers())}
    network = copy.deepcopy(network, shared)
    for layer in network.modules():
        if type(layer) is nn.Conv2d and _is_ordinary(layer):
            bias = layer.weight.new_zeros(layer.out_channels) if layer.bias is None else layer.bias
            vars(layer)["forward"] = Convolution(
                layer.weight, bias, layer.stride[0], int(layer.padding[0]), layer.groups
            )
    return network


def _is_ordinary(layer: nn.Conv2d) -> bool:
    is_even = len(set(layer.stride)) == len(set(layer.padding)) == 1
    is_altered = "forward" in vars(layer) or "weight" in vars(layer)  # as by weight_norm
    settings = (layer.padding_mode, layer.dilation, layer.weight.dtype)
    return is_even and not is_altered and settings == ("zeros", (1, 1), torch.float32)
