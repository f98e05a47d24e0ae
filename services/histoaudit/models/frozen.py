"""torchvision's ResNets and ShuffleNet V2 from their weights alone, rearranged for speed. They compute the same."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from histoaudit.models.convolutions import Convolution

BATCH_NORM_EPSILON = 1e-5
ALL = slice(None)

Layer = Callable[[Tensor], Tensor]
Order = Tensor | slice  # for each channel of a tensor, which of torchvision's it is


class FrozenNetwork:
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        layers = _Layers(weights, device)
        if "bn1.weight" in weights:
            self.stem, self._stages = layers.convolution("conv1", "bn1", stride=2), list(_residual_blocks(layers))
        else:
            self.stem, self._stages = layers.numbered("conv1", 0, stride=2), list(_shuffling_stages(layers))
        self.head_weight, self.head_bias = (weights[f"fc.{name}"].to(device, copy=True) for name in ("weight", "bias"))

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(inputs)))

    def stages(self, stem: Tensor) -> Tensor:
        """Up to layer4 or conv5."""
        return _in_turn(self._stages, functional.max_pool2d(stem, 3, 2, 1))

    def head(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):  # half precision would round the logit itself
            return functional.linear(features.mean(dim=(2, 3), dtype=torch.float32), self.head_weight, self.head_bias)


class _Layers:
    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self.weights, self._device = weights, device

    def blocks(self, stage: str, first_layer: str) -> list[str]:
        names = (f"{stage}.{number}" for number in itertools.count())
        return list(itertools.takewhile(lambda name: f"{name}.{first_layer}.weight" in self.weights, names))

    def convolution(self, name: str, norm: str, stride: int = 1, relu: bool = True, order: Order = ALL) -> Convolution:
        """With its batch norm folded in, for inputs in that order. A depthwise one keeps their order."""
        mean, variance, scale, shift = (
            self.weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        folded = fuse_conv_bn_weights(
            self.weights[f"{name}.weight"], None, mean, variance, BATCH_NORM_EPSILON, scale, shift
        )
        weight, bias = (each.to(self._device) for each in folded)
        padding = weight.shape[2] // 2
        if weight.shape[1] == 1:
            return Convolution(weight[order], bias[order], stride, padding, len(weight), relu)
        return Convolution(weight[:, order], bias, stride, padding, 1, relu)

    def numbered(self, within: str, number: int, stride: int = 1, relu: bool = True, order: Order = ALL) -> Convolution:
        return self.convolution(f"{within}.{number}", f"{within}.{number + 1}", stride, relu, order)


def _in_turn(layers: Sequence[Layer], features: Tensor) -> Tensor:
    for layer in layers:
        features = layer(features)
    return features


def _residual_blocks(layers: _Layers) -> Iterator[Layer]:
    for stage in (1, 2, 3, 4):
        for place, block in enumerate(layers.blocks(f"layer{stage}", "conv1")):
            stride = 2 if stage > 1 and place == 0 else 1
            strides = (1, stride, 1) if f"{block}.conv3.weight" in layers.weights else (stride, 1)
            path = [layers.convolution(f"{block}.conv{n}", f"{block}.bn{n}", each) for n, each in enumerate(strides, 1)]
            resizes = f"{block}.downsample.0.weight" in layers.weights
            shortcut = [layers.numbered(f"{block}.downsample", 0, stride, relu=False)] if resizes else []
            yield functools.partial(_residual, path, shortcut)


def _residual(path: list[Convolution], shortcut: list[Convolution], features: Tensor) -> Tensor:
    return path[-1](_in_turn(path[:-1], features), _in_turn(shortcut, features))


def _shuffling_stages(layers: _Layers) -> Iterator[Layer]:
    order: Order = ALL
    for number in (2, 3, 4):
        yield (stage := _ShufflingStage(layers, layers.blocks(f"stage{number}", "branch2.0"), order))
        order = stage.order
    yield layers.numbered("conv5", 0, order=order)


class _ShufflingStage:
    """Each block passes on half of its channels, works on the others, and interleaves the two: five copies a block.

    Here each branch's output stays where it is, as a piece. A block takes the last channels of every piece, in one
    copy, and its weights are put in the order in which those arrive.
    """

    def __init__(self, layers: _Layers, blocks: list[str], order: Order) -> None:
        def branch(block: str, stride: int, order: Order) -> list[Convolution]:
            layer = functools.partial(layers.numbered, f"{block}.branch2")
            return [layer(0, order=order), layer(3, stride, relu=False), layer(5)]

        side = functools.partial(layers.numbered, f"{blocks[0]}.branch1", order=order)
        self._first = [side(0, 2, relu=False), side(2)], branch(blocks[0], 2, order)
        self._blocks: list[tuple[list[int], list[Convolution]]] = []
        piece_of = torch.tensor([0, 1]).repeat(len(self._first[0][1].bias))  # for each of torchvision's channels
        for pieces, block in enumerate(blocks[1:], 2):
            passed, taken = piece_of.chunk(2)
            self._blocks.append(
                (taken.bincount(minlength=pieces).tolist(), branch(block, 1, taken.argsort(stable=True)))
            )
            piece_of = torch.stack([passed, torch.full_like(passed, pieces)], dim=1).flatten()
        self.order = piece_of.argsort(stable=True)

    def __call__(self, features: Tensor) -> Tensor:
        pieces = [_in_turn(branch, features).permute(0, 2, 3, 1) for branch in self._first]
        for counts, branch in self._blocks:
            parts = [piece.split([piece.shape[3] - n, n], dim=3) for piece, n in zip(pieces, counts, strict=True)]
            passed, taken = zip(*parts, strict=True)
            pieces = [*passed, _in_turn(branch, _joined(taken)).permute(0, 2, 3, 1)]
        return _joined(pieces)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(pieces), dim=3).permute(0, 3, 1, 2)
