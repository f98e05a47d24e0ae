"""A convolution on the CPU through the oneDNN operators that torch.compile would choose, without its half minute."""

import torch
from torch import Tensor


class FusedConvolution:
    """Adds the shortcut and applies the ReLU in the same pass, and lays its weights out once. It has no gradient."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        stride: int = 1,
        padding: int = 0,
        groups: int = 1,
        relu: bool = False,
    ) -> None:
        self._weight, self._bias, self._relu = weight, bias, relu
        self._geometry = ([padding] * 2, [stride] * 2, [1, 1], groups)
        self._laid_out = torch.Size(), weight  # for the last height and width

    def __call__(self, inputs: Tensor, shortcut: Tensor | None = None) -> Tensor:
        size, weight = self._laid_out
        if size != inputs.shape[2:]:
            weight = torch.ops.mkldnn._reorder_convolution_weight(self._weight, *self._geometry, inputs.shape)
            self._laid_out = inputs.shape[2:], weight
        inputs, convolve = inputs.contiguous(memory_format=torch.channels_last), torch.ops.mkldnn._convolution_pointwise
        if shortcut is None:
            operator, operands = convolve.default, [inputs]
            fused: list[object] = ["relu" if self._relu else "none", [], ""]
        else:
            operator, operands = convolve.binary, [inputs, shortcut]
            fused = ["add", None, "relu" if self._relu else None, [], None]
        outputs: Tensor = operator(*operands, weight, self._bias, *self._geometry, *fused)
        return outputs
