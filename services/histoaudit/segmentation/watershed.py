"""A nuclei segmenter that needs no weights: threshold haematoxylin, then split clumps. It gives no types.

The constants were chosen on CoNSeP's training images.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.morphology import remove_small_holes, remove_small_objects
from skimage.segmentation import watershed

from histoaudit.imaging.arrays import RGB, Floats, Mask
from histoaudit.imaging.filters import tissue_mask
from histoaudit.imaging.macenko import DENSITY, Stains, haematoxylin
from histoaudit.imaging.nuclei import Nuclei, resampled

SMOOTHING_UM = 0.5
SURROUNDINGS_UM, SURROUNDINGS_SHARE = 10.0, 0.5  # taken off the stain, since cytoplasm holds some too
OTSU_SHARE = 0.9
MIN_HAEMATOXYLIN = 0.2  # Otsu splits any image in two, even one without nuclei
MIN_GREEN_TO_RED, MIN_GREEN_TO_BLUE = 0.9, 1.2  # both stains absorb green most, and ink and dirt do not
SEED_SMOOTHING_UM = 0.8
SEED_SPACING_UM = 1.5
MIN_NUCLEUS_UM2 = 4.0
MAX_HOLE_UM2 = 40.0


@dataclass(frozen=True)
class WatershedSegmenter:
    stains: Stains
    mpp: float = 0.25  # finer images are reduced to this, and coarser ones taken as they are
    types: tuple[str, ...] = ()

    def segment(self, pixels: RGB, mpp: float) -> Nuclei:
        if mpp < 0.9 * self.mpp:
            pixels, mpp = resampled(pixels, mpp, self.mpp), self.mpp
        mask = _nuclear_pixels(pixels, mpp, self.stains)
        depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), SEED_SMOOTHING_UM / mpp)
        peaks = depth == ndimage.maximum_filter(depth, 1 + 2 * round(SEED_SPACING_UM / mpp))
        seeds, _ = ndimage.label(peaks & mask, np.ones((3, 3)))
        return Nuclei.of(watershed(-depth, seeds, mask=mask))


def _nuclear_pixels(pixels: RGB, mpp: float, stains: Stains) -> Mask:
    red, green, blue = (_smooth(DENSITY.astype(np.float32)[pixels[..., channel]], mpp) for channel in range(3))
    stained = tissue_mask(pixels) & (green >= MIN_GREEN_TO_RED * red) & (green >= MIN_GREEN_TO_BLUE * blue)
    if not stained.any():
        return stained
    stain = _smooth(haematoxylin(pixels, stains), mpp)
    contrast = stain - SURROUNDINGS_SHARE * _surroundings(stain, mpp)
    # Over tissue only: with glass included, Otsu would separate tissue from glass.
    mask = stained & (contrast > OTSU_SHARE * threshold_otsu(contrast[stained])) & (stain > MIN_HAEMATOXYLIN)
    mask = remove_small_holes(mask, max_size=math.floor(MAX_HOLE_UM2 / mpp**2))
    mask = ndimage.binary_opening(np.pad(mask, 1, mode="edge"))[1:-1, 1:-1]
    return np.asarray(remove_small_objects(mask, max_size=math.floor(MIN_NUCLEUS_UM2 / mpp**2)))


def _smooth(plane: Floats, mpp: float) -> Floats:
    return np.asarray(ndimage.gaussian_filter(plane, SMOOTHING_UM / mpp))


def _surroundings(plane: Floats, mpp: float) -> Floats:
    """Three box filters stand in for a wide Gaussian, at a cost that does not grow with its width."""
    for _ in range(3):
        plane = ndimage.uniform_filter(plane, 1 + 2 * round(SURROUNDINGS_UM / mpp))
    return plane
