"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, CVPR 2016): fp32, with a quarter of the products.

Each 4 x 4 patch of the output is AFTER [(KERNEL g KERNEL') * (BEFORE d BEFORE')] AFTER', for the kernel g and the
6 x 6 patch d of the input. Summed over channels, the 36 products are one 1 x 1 convolution in 36 groups.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from histoaudit.imaging.arrays import Floats
from histoaudit.models.cores import on_each_core
from histoaudit.models.onednn import FusedConvolution

POINTS = (0, 1, -1, 0.5, -2)  # these round less than the usual 0, +-1 and +-2
PATCHES_AT_A_TIME = 64  # stay in the cache


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial at each point, and at infinity."""
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


KERNEL = torch.tensor(np.kron(_powers(3), _powers(3)), dtype=torch.float32)
BEFORE = np.ascontiguousarray(np.linalg.inv(_powers(6)).T, np.float32)
AFTER = np.ascontiguousarray(_powers(4).T, np.float32)


class Winograd:
    """With a stride and a padding of 1, on a CPU. It has no gradient."""

    def __init__(self, weight: Tensor, bias: Tensor, relu: bool) -> None:
        kernels = KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        self._multiply = FusedConvolution(kernels.view(-1, weight.shape[1], 1, 1), None, groups=36)
        self._bias, self._floor = bias.numpy(), np.float32(0 if relu else -np.inf)

    def __call__(self, inputs: Tensor, shortcut: Tensor | None = None) -> Tensor:
        pixels = _channels_last(inputs)
        count, height, width, channels = pixels.shape
        outputs = np.empty((count, height, width, len(self._bias)), np.float32)
        added = outputs[:0] if shortcut is None else _channels_last(shortcut)
        corners = np.column_stack([each.ravel() for each in np.mgrid[:count, :height:4, :width:4]])
        parts = np.split(corners, range(PATCHES_AT_A_TIME, len(corners), PATCHES_AT_A_TIME))
        # Short parts are padded, since each new size lays the weights out again.
        size = PATCHES_AT_A_TIME if 2 * len(corners) > PATCHES_AT_A_TIME else len(corners)

        def convolve(part: np.ndarray) -> None:
            patches = torch.empty(1, 1, size, 36 * channels, dtype=torch.float32)
            patches[:, :, len(part) :] = 0
            _transform_inputs(pixels, part, patches.numpy().reshape(size, 6, 6, -1))
            products = _channels_last(self._multiply(patches.permute(0, 3, 1, 2))).reshape(size, 6, -1)
            _transform_outputs(products, part, self._bias, added, self._floor, outputs)

        list(on_each_core(convolve, parts))
        return torch.from_numpy(outputs).permute(0, 3, 1, 2)


def _channels_last(tensor: Tensor) -> Floats:
    return tensor.permute(0, 2, 3, 1).contiguous().numpy()


@numba.njit(nogil=True, cache=True)
def _transform_inputs(pixels: Floats, corners: np.ndarray, patches: Floats) -> None:
    _, height, width, channels = pixels.shape
    patch, half = np.empty((6, 6, channels), np.float32), np.empty((6, channels), np.float32)
    patch_rows, half_row = patch.reshape(6, -1), half.reshape(-1)
    for number, (image, top, left) in enumerate(corners):
        for row in range(6):
            for column in range(6):
                y, x = top + row - 1, left + column - 1
                if 0 <= y < height and 0 <= x < width:
                    for channel in range(channels):
                        patch[row, column, channel] = pixels[image, y, x, channel]
                else:
                    patch[row, column] = 0
        for row in range(6):
            _mix(BEFORE[row], patch_rows, half_row)
            for column in range(6):
                _mix(BEFORE[column], half, patches[number, row, column])


@numba.njit(nogil=True, cache=True)
def _transform_outputs(
    products: Floats, corners: np.ndarray, bias: Floats, added: Floats, floor: np.float32, outputs: Floats
) -> None:
    _, height, width, channels = outputs.shape
    half = np.empty((6, channels), np.float32)
    half_row = half.reshape(-1)
    for number, (image, top, left) in enumerate(corners):
        for row in range(min(4, height - top)):
            _mix(AFTER[row], products[number], half_row)
            for column in range(min(4, width - left)):
                pixel = outputs[image, top + row, left + column]
                _mix(AFTER[column], half, pixel)
                if len(added):
                    for channel in range(channels):
                        pixel[channel] += added[image, top + row, left + column, channel]
                for channel in range(channels):
                    value = pixel[channel] + bias[channel]
                    pixel[channel] = floor if value < floor else value  # unlike max, this keeps a NaN


@numba.njit(inline="always")
def _mix(weights: Floats, rows: Floats, mixed: Floats) -> None:
    a, b, c, d, e, f = weights[0], weights[1], weights[2], weights[3], weights[4], weights[5]
    for i in range(len(mixed)):
        mixed[i] = a * rows[0, i] + b * rows[1, i] + c * rows[2, i] + d * rows[3, i] + e * rows[4, i] + f * rows[5, i]
