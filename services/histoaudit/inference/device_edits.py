"""The edits of `imaging` for whole batches on a GPU, to within one grey level. Tiles are (tiles, H, W, 3) bytes.

Their sizes and tables are arguments, so that they are stated once and this needs torch alone.
"""

import torch
from torch import Tensor
from torch.nn import functional


def grey_levels(tiles: Tensor) -> Tensor:
    red, green, blue = tiles.int().unbind(-1)
    return (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16


def with_hue_of(tiles: Tensor, donors: Tensor, nearness: Tensor) -> Tensor:
    shifts = (_hue_by_grey(donors, nearness) - _hue_by_grey(tiles, nearness)).round().short()
    numbers = torch.arange(len(tiles), device=tiles.device)[:, None, None]
    return (tiles + shifts[numbers, grey_levels(tiles)]).clamp(0, 255).byte()


def _hue_by_grey(tiles: Tensor, nearness: Tensor) -> Tensor:
    """Summed as integers, whose order a GPU may change without changing the sum."""
    grey = grey_levels(tiles).flatten(1)[..., None].long()
    values = torch.cat([tiles.flatten(1, 2) - grey, torch.ones_like(grey)], dim=2)
    sums = values.new_zeros(len(tiles), 256, 4).scatter_add_(1, grey.expand_as(values), values)
    smooth = nearness @ sums.double()
    return smooth[..., :3] / smooth[..., 3:]


def with_flat_glass(tiles: Tensor, glass_from_grey: int, neutral: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    glass = (grey_levels(tiles) >= glass_from_grey)[..., None]
    totals, areas = (each.sum(dim=(1, 2), keepdim=True) for each in (tiles * glass, glass))
    own = (totals.double() / areas.clamp(min=1)).round().byte()
    return torch.where(glass, tiles.new_tensor(neutral), tiles), torch.where(glass, own, tiles)


def masked_and_controls(
    tiles: Tensor, masks: Tensor, shifts: Tensor, glass_from_grey: int, margin_px: int, step_px: int, sigma: float
) -> Tensor:
    """(tiles, 1 + draws, H, W, 3). `shifts` is (tiles, draws, candidates, 2)."""
    for _ in range(margin_px):
        wide = functional.pad(masks, (1, 1, 1, 1))
        masks = masks | wide[:, :-2, 1:-1] | wide[:, 2:, 1:-1] | wide[:, 1:-1, :-2] | wide[:, 1:-1, 2:]
    tissue = grey_levels(tiles) < glass_from_grey
    painted = torch.stack([masks, *(_displaced(masks, tissue, each) for each in shifts.unbind(1))], dim=1)
    return torch.where(painted[..., None], _surroundings(tiles, masks, step_px, sigma)[:, None], tiles[:, None])


def _displaced(masks: Tensor, tissue: Tensor, shifts: Tensor) -> Tensor:
    count, height, width = masks.shape
    numbers = torch.arange(count, device=masks.device)
    rows, columns = (
        (torch.arange(n, device=masks.device) - shifts[..., i, None]) % n for i, n in enumerate((height, width))
    )
    moved = masks[numbers[:, None, None, None], rows[..., None], columns[:, :, None]]
    return moved[numbers, (moved & tissue[:, None]).sum(dim=(2, 3)).argmax(dim=1)]


def _surroundings(tiles: Tensor, masks: Tensor, step_px: int, sigma: float) -> Tensor:
    outside = ~masks[..., None]
    planes = torch.cat([tiles * outside, outside], dim=3).permute(0, 3, 1, 2).float()
    coarse = functional.avg_pool2d(planes, step_px, ceil_mode=True)
    down, across = (_smoothing(side, sigma).to(coarse) for side in coarse.shape[2:])
    smooth = down @ coarse @ across.T + 1e-3 * coarse.mean(dim=(2, 3), keepdim=True)
    colour = functional.interpolate((smooth[:, :3] / smooth[:, 3:]).round(), masks.shape[1:], mode="bilinear")
    colour = colour.where(outside.flatten(1).any(1).view(-1, 1, 1, 1), tiles.float().mean(dim=(1, 2))[..., None, None])
    return colour.round().byte().permute(0, 2, 3, 1)


def _smoothing(side: int, sigma: float) -> Tensor:
    """A Gaussian filter that reflects at the edges, as a matrix."""
    radius = int(4 * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1)
    places = (torch.arange(side)[:, None] + offsets) % (2 * side)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(0).expand(side, -1)
    return torch.zeros(side, side).scatter_add_(1, torch.minimum(places, 2 * side - 1 - places), weights)
