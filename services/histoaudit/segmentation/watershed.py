"""A nuclei segmenter that needs no weights: threshold haematoxylin, then split clumps. It gives no types.

The constants were chosen on CoNSeP's training images, and those against false nuclei on breast stroma too.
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

SMOOTHING_UM, COLOUR_SMOOTHING_UM = 0.3, 0.5
STAIN_CEILING = 1.6  # times Otsu's threshold, or dark lymphocytes would lift it above pale tumour nuclei
SURROUNDINGS_UM = 6.0
MEAN_SHARE, SPREAD_SHARE = 0.7, 0.3  # of the surroundings' stain, which a nucleus must stand out from
OTSU_SHARE = 0.8
TEXTURE_QUANTILES, TEXTURE_REACH = (0.05, 0.3), 1.2
MIN_RADIUS_UM = 0.75
MIN_HAEMATOXYLIN, MIN_CONTRAST = 0.2, 0.1  # Otsu splits any image in two, even one without nuclei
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
    """Every threshold is taken over stained tissue only. With glass, Otsu would separate tissue from glass."""
    density = ndimage.gaussian_filter(DENSITY.astype(np.float32)[pixels], COLOUR_SMOOTHING_UM / mpp, axes=(0, 1))
    red, green, blue = np.moveaxis(density, 2, 0)
    stained = tissue_mask(pixels) & (green >= MIN_GREEN_TO_RED * red) & (green >= MIN_GREEN_TO_BLUE * blue)
    if not stained.any():
        return np.asarray(stained)
    stain = np.maximum(haematoxylin(pixels, stains), 0)
    ceiling = STAIN_CEILING * max(threshold_otsu(stain[stained]), np.median(stain[stained]) + 2 * MIN_CONTRAST)
    stain = ndimage.gaussian_filter(np.minimum(stain, np.float32(ceiling)), SMOOTHING_UM / mpp)
    mask = stained & (stain > MIN_HAEMATOXYLIN) & _stands_out(stain, stained, mpp)
    mask = remove_small_holes(mask, max_size=math.floor(MAX_HOLE_UM2 / mpp**2))
    reach = math.floor(MIN_RADIUS_UM / mpp)
    disc = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= MIN_RADIUS_UM / mpp
    mask = ndimage.binary_dilation(ndimage.binary_erosion(mask, disc, border_value=1), disc)
    return np.asarray(remove_small_objects(mask, max_size=math.floor(MIN_NUCLEUS_UM2 / mpp**2)))


def _stands_out(stain: Floats, stained: Mask, mpp: float) -> Mask:
    weight = _surroundings(stained.astype(np.float32), mpp) + 1e-3
    mean, mean_square = (_surroundings(stain**power * stained, mpp) / weight for power in (1, 2))
    contrast = stain - MEAN_SHARE * mean - SPREAD_SHARE * np.sqrt(np.maximum(mean_square - mean**2, 0))
    otsu = threshold_otsu(values := contrast[stained])
    cytoplasm = values[values <= otsu].mean()
    # Where nuclei are few, Otsu splits the stroma's own texture. The palest pixels show how far that reaches.
    palest, pale = np.quantile(values, TEXTURE_QUANTILES)
    return np.asarray(
        contrast > max(cytoplasm + OTSU_SHARE * (otsu - cytoplasm), pale + TEXTURE_REACH * (pale - palest))
    )


def _surroundings(plane: Floats, mpp: float) -> Floats:
    """Three box filters stand in for a wide Gaussian, at a cost that does not grow with its width."""
    for _ in range(3):
        plane = ndimage.uniform_filter(plane, 1 + 2 * round(SURROUNDINGS_UM / mpp))
    return plane
