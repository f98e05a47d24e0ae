"""HoVer-Net (Graham et al., Medical Image Analysis 2019). Layers are named as the published checkpoints name them."""

from collections import OrderedDict
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

Mode = Literal["fast", "original"]

# The decoders pad nothing, so each mode maps one size of window to a smaller one in its middle.
WINDOWS_PX: dict[Mode, tuple[int, int]] = {"fast": (256, 164), "original": (270, 80)}
ENCODER_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # bottleneck width and units, as in ResNet-50
DENSE_WIDTH, DENSE_GROWTH, DENSE_GROUPS = 128, 32, 4
STEM = "conv0./.weight"
TYPE_HEAD = "decoder.tp.u0.conv.weight"


class HoverNet(nn.Module):
    """Takes RGB from 0 to 255. Gives logits of type ("tp") and of nucleus ("np"), and distances ("hv")."""

    def __init__(self, mode: Mode, type_count: int) -> None:
        super().__init__()
        self.mode = mode
        kernel = 3 if mode == "fast" else 5
        self.conv0 = _chain({"/": _conv(3, 64, 7, padding=3 * (mode == "fast")), **_activation("", 64)})
        channels = 64
        for number, (width, units) in enumerate(ENCODER_STAGES):
            self.add_module(f"d{number}", _ResidualStage(channels, width, units, stride=2 if number else 1))
            channels = 4 * width
        self.conv_bot = _conv(channels, 1024, 1)
        heads = {"tp": 1 + type_count} if type_count else {}
        self.decoder = nn.ModuleDict({name: _Decoder(kernel, n) for name, n in (heads | {"np": 2, "hv": 2}).items()})
        # The checkpoints hold their upsampling kernel. It is all ones, which is nearest neighbour.
        self.upsample2x = nn.Module()
        self.upsample2x.register_buffer("unpool_mat", torch.ones(2, 2))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features = [self.conv0(pixels / 255)]
        for number in range(len(ENCODER_STAGES)):
            features.append(self.get_submodule(f"d{number}")(features[-1]))
        deepest = self.conv_bot(features[-1])
        return {name: decoder(deepest, features[-2:0:-1]) for name, decoder in self.decoder.items()}


class _ResidualStage(nn.Module):
    """Pre-activation bottlenecks. The stage before ends with an activation, so the first unit has none."""

    def __init__(self, channels: int, width: int, units: int, stride: int) -> None:
        super().__init__()
        self.units = nn.ModuleList([_chain(_bottleneck(channels, width, stride))])
        for _ in range(units - 1):
            self.units.append(_chain(_activation("preact/", 4 * width) | _bottleneck(4 * width, width, 1)))
        self.shortcut = _conv(channels, 4 * width, 1, stride=stride)
        self.blk_bna = _chain(_activation("", 4 * width))

    def forward(self, features: Tensor) -> Tensor:
        features = self.units[0](features).add_(self.shortcut(features))
        for unit in self.units[1:]:
            features = unit(features).add_(features)
        activated: Tensor = self.blk_bna(features)
        return activated


class _DenseStage(nn.Module):
    def __init__(self, channels: int, kernel: int, units: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(
            _chain(
                {
                    **_activation("preact_bna/", inputs),
                    "conv1": _conv(inputs, DENSE_WIDTH, 1),
                    **_activation("conv1/", DENSE_WIDTH),
                    "conv2": _conv(DENSE_WIDTH, DENSE_GROWTH, kernel, groups=DENSE_GROUPS),
                }
            )
            for inputs in range(channels, channels + units * DENSE_GROWTH, DENSE_GROWTH)
        )
        self.blk_bna = _chain(_activation("", channels + units * DENSE_GROWTH))

    def forward(self, features: Tensor) -> Tensor:
        for unit in self.units:
            grown = unit(features)
            features = torch.cat([_middle(features, grown), grown], dim=1)
        activated: Tensor = self.blk_bna(features)
        return activated


class _Decoder(nn.Module):
    def __init__(self, kernel: int, outputs: int) -> None:
        super().__init__()
        self.u3, self.u2 = (
            _chain(
                {
                    "conva": _conv(channels, channels // 4, kernel),
                    "dense": _DenseStage(channels // 4, kernel, units),
                    "convf": _conv(channels // 2, channels // 2, 1),
                }
            )
            for channels, units in ((1024, 8), (512, 4))
        )
        self.u1 = _chain({"conva": _conv(256, 64, kernel, padding=kernel // 2)})
        self.u0 = _chain({**_activation("", 64), "conv": nn.Conv2d(64, outputs, 1)})

    def forward(self, features: Tensor, skips: list[Tensor]) -> Tensor:
        for stage, skip in zip((self.u3, self.u2, self.u1), skips, strict=True):
            doubled = interpolate(features, scale_factor=2)
            features = stage(doubled.add_(_middle(skip, doubled)))
        maps: Tensor = self.u0(features)
        return maps


def _bottleneck(channels: int, width: int, stride: int) -> dict[str, nn.Module]:
    # The weights come from TensorFlow, which pads a strided convolution on the far side only.
    pad = {"conv2/pad": nn.ZeroPad2d((0, 1, 0, 1))} if stride == 2 else {}
    return {
        "conv1": _conv(channels, width, 1),
        **_activation("conv1/", width),
        **pad,
        "conv2": _conv(width, width, 3, stride=stride, padding=0 if pad else 1),
        **_activation("conv2/", width),
        "conv3": _conv(width, 4 * width, 1),
    }


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 0, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)


def _activation(prefix: str, channels: int) -> dict[str, nn.Module]:
    return {f"{prefix}bn": nn.BatchNorm2d(channels), f"{prefix}relu": nn.ReLU(inplace=True)}


def _chain(layers: dict[str, nn.Module]) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _middle(features: Tensor, like: Tensor) -> Tensor:
    side = like.shape[-1]
    margin = (features.shape[-1] - side) // 2
    return features[..., margin : margin + side, margin : margin + side]
