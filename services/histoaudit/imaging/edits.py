"""Fills a mask in, and makes the control that fills the same shape somewhere else."""

import numpy as np
import scipy
from numpy.typing import NDArray
from PIL import Image

from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.filters import tissue_mask

MARGIN_UM = 1.0  # blur spreads a nucleus's colour beyond its outline
FILL_SMOOTHING_UM = 4.0
DISPLACEMENT_CANDIDATES = 8


def masked_and_controls(tile: RGB, mask: Mask, mpp: float, draws: int, rng: np.random.Generator) -> RGB:
    """The tile with `mask` filled in, then `draws` copies with the mask displaced: (1 + draws, H, W, 3).

    All get the same paint over the same area, so they differ only in what lies under it.
    """
    grown = scipy.ndimage.binary_dilation(mask, iterations=fill_sizes(mpp)[0])
    paint = surroundings(tile, grown, mpp)
    tissue = tissue_mask(tile)
    masks = np.stack([grown, *(displace(grown, tissue, rng) for _ in range(draws))])
    return np.where(masks[..., None], paint, tile)


def fill_sizes(mpp: float) -> tuple[int, int, float]:
    """The mask's margin and the step of the paint's coarse grid, in pixels, and the paint's smoothing, in steps."""
    step_px = max(1, int(FILL_SMOOTHING_UM / mpp / 2))
    return max(1, round(MARGIN_UM / mpp)), step_px, FILL_SMOOTHING_UM / mpp / step_px


def surroundings(tile: RGB, mask: Mask, mpp: float) -> RGB:
    """The local mean colour of what is outside the mask, at every pixel."""
    if mask.all():
        return np.broadcast_to(tile.mean(axis=(0, 1)).round().astype(np.uint8), tile.shape)
    outside = ~mask
    _, step_px, sigma = fill_sizes(mpp)

    def local_mean(plane: np.ndarray) -> np.ndarray:
        coarse = np.asarray(Image.fromarray(plane.astype(np.float32)).reduce(step_px))
        # A trace of the tile-wide mean takes over deep inside large masks.
        return np.asarray(scipy.ndimage.gaussian_filter(coarse, sigma) + 1e-3 * coarse.mean())

    colour = np.dstack([local_mean(tile[..., channel] * outside) for channel in range(3)])
    coarse = (colour / local_mean(outside)[..., None]).round().astype(np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(tile.shape[1::-1], Image.Resampling.BILINEAR))


def displace[Value: np.generic](mask: NDArray[Value], tissue: Mask, rng: np.random.Generator) -> NDArray[Value]:
    """Shift the mask around the tile's edges by at least an eighth of the tile, keeping it on tissue.

    A control that fell on glass would remove less tissue than the mask does, and flatter the model.
    """
    candidates = (np.roll(mask, shift, axis=(0, 1)) for shift in candidate_shifts(mask.shape, rng))
    return max(candidates, key=lambda moved: np.count_nonzero(np.logical_and(moved, tissue)))


def candidate_shifts(shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.int64]:
    size = np.array(shape)
    return rng.integers(size // 8, size - size // 8, (DISPLACEMENT_CANDIDATES, 2), endpoint=True)
