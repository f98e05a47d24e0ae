"""Runs HoVer-Net or the light network over an image of any size, and turns its maps into nuclei."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.imaging.nuclei import Nuclei, Shape, TypeNumbers, resampled, shape_at
from histoaudit.models.device import on_device
from histoaudit.models.hovernet import WINDOWS_PX, HoverNet
from histoaudit.models.light_net import STRIDE_PX, LightNet
from histoaudit.models.networks import as_pixels
from histoaudit.segmentation.hover_maps import MAPS_MPP, instances_from

LIGHT_MARGIN_PX = 16
LIGHT_WINDOW_PX = 1216
GPU_BATCH_PIXELS = 1 << 20


class NeuralSegmenter:
    """`outputs` names each type that the network tells apart. Types of one name are merged."""

    def __init__(
        self, network: HoverNet | LightNet, mpp: float, outputs: Sequence[str], device: str, threads: int
    ) -> None:
        self._on_device = functools.partial(on_device, device, threads)
        self._device = on_device(device, threads, lambda found: found)
        self._network = network.eval().requires_grad_(False)
        self._network.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.mpp = mpp
        self.types = tuple(dict.fromkeys(outputs))
        self._merged = np.array([0, *(1 + self.types.index(name) for name in outputs)], np.uint8)

    def segment(self, pixels: RGB, mpp: float) -> Nuclei:
        at_own_mpp, shape = resampled(pixels, mpp, self.mpp), shape_at(pixels.shape, mpp, MAPS_MPP)
        # Only the network waits its turn on the device, so other threads' post-processing overlaps it.
        planes, votes = self._on_device(lambda _: self._planes(at_own_mpp, shape))
        found = Nuclei.of(instances_from(planes[0] >= 0, planes[1:]), votes)
        return Nuclei(found.instances, self._merged[found.type_of])

    @torch.inference_mode()
    def _planes(self, pixels: RGB, shape: Shape) -> tuple[Floats, TypeNumbers | None]:
        """At `shape`: each pixel's evidence for a nucleus and its two offsets, and its likeliest type."""
        maps = self._maps(pixels)[None]
        planes = interpolate(maps[:, :3], shape, mode="bilinear")[0].cpu().numpy()
        if not self.types:
            return planes, None
        votes = 1 + maps[:, 3:].max(dim=1, keepdim=True).indices.byte()
        return planes, interpolate(votes, shape, mode="nearest-exact")[0, 0].cpu().numpy()

    def _maps(self, pixels: RGB) -> Tensor:
        height, width = pixels.shape[:2]
        margin, (down, across) = self._windows(height, width)
        rows, columns = math.ceil(height / down), math.ceil(width / across)
        padding = ((margin, margin + rows * down - height), (margin, margin + columns * across - width), (0, 0))
        padded = np.pad(pixels, padding, "reflect")
        windows = [
            padded[y : y + down + 2 * margin, x : x + across + 2 * margin]
            for y, x in itertools.product(range(0, height, down), range(0, width, across))
        ]
        size = max(1, GPU_BATCH_PIXELS // windows[0][..., 0].size) if self._device.type == "cuda" else 1
        parts = [self._predict(np.stack(windows[i : i + size]), down, across) for i in range(0, len(windows), size)]
        grid: Tensor = torch.cat(parts).unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4)
        return grid.reshape(-1, rows * down, columns * across)[:, :height, :width]

    def _windows(self, height: int, width: int) -> tuple[int, Shape]:
        """The margin that each window needs, and the size of the part that is kept."""
        if isinstance(self._network, HoverNet):
            window, kept = WINDOWS_PX[self._network.mode]
            return (window - kept) // 2, (kept, kept)
        down, across = (
            STRIDE_PX * math.ceil(side / math.ceil(side / LIGHT_WINDOW_PX) / STRIDE_PX) for side in (height, width)
        )
        return LIGHT_MARGIN_PX, (down, across)

    def _predict(self, windows: RGB, height: int, width: int) -> Tensor:
        heads = self._network(as_pixels(windows, self._device))
        types = [heads["tp"][:, 1:]] if self.types else []
        maps = torch.cat([heads["np"][:, 1:] - heads["np"][:, :1], heads["hv"], *types], dim=1)
        margin = (maps.shape[-1] - width) // 2
        return maps[..., margin : margin + height, margin : margin + width]
