"""The light segmenter: HoVer-Net's three heads on a U-Net over the first three stages of ResNet-18."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle

from histoaudit.models.networks import Weights, new_network, standardised

STRIDE_PX = 16  # inputs are multiples of this
DECODER_WIDTHS = (128, 64, 48)


class LightNet(nn.Module):
    """Takes and gives what HoverNet does, but at any size and with no margin lost."""

    def __init__(self, type_count: int, backbone: Weights | None = None, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        resnet = dict(new_network("resnet18", backbone, generator).named_children())
        stages = (("conv1", "bn1", "relu"), ("maxpool", "layer1"), ("layer2",), ("layer3",))
        self.encoder = nn.ModuleList(nn.Sequential(*(resnet[name] for name in stage)) for stage in stages)
        inputs = (256 + 128, DECODER_WIDTHS[0] + 64, DECODER_WIDTHS[1] + 64)
        self.decoder = nn.ModuleList(
            nn.Sequential(nn.Conv2d(n, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
            for n, width in zip(inputs, DECODER_WIDTHS, strict=True)
        )
        self._channels = ({"tp": 1 + type_count} if type_count else {}) | {"np": 2, "hv": 2}
        # Each feature draws its own 2 x 2 pixels, so that nothing wide is computed at full resolution.
        self.heads = nn.Conv2d(DECODER_WIDTHS[-1], 4 * sum(self._channels.values()), 3, padding=1, bias=False)
        for layer in (*self.decoder.modules(), self.heads):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight, a=2, generator=generator)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        features, skips = standardised(pixels), []
        for stage in self.encoder:
            skips.append(features := stage(features))
        for stage, skip in zip(self.decoder, skips[-2::-1], strict=True):
            features = stage(torch.cat([interpolate(features, scale_factor=2), skip], dim=1))
        maps = pixel_shuffle(self.heads(features).contiguous(), 2).float()
        return dict(zip(self._channels, maps.split(list(self._channels.values()), dim=1), strict=True))
