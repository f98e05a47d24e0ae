"""A nuclei segmenter that needs no weights: threshold haematoxylin, then split clumps. It gives no types."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.morphology import local_maxima, remove_small_holes, remove_small_objects
from skimage.segmentation import relabel_sequential, watershed

from histoaudit.core.errors import InputError
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.filters import tissue_mask
from histoaudit.imaging.macenko import Stains, haematoxylin

MAX_MPP = 1.1
SMOOTHING_UM = 0.5
SEED_SMOOTHING_UM = 0.8
MIN_NUCLEUS_UM2 = 6.0
MAX_HOLE_UM2 = 40.0
MIN_HAEMATOXYLIN = 0.35  # Otsu splits any image in two, even one without nuclei


def segment_nuclei(tile: RGB, mpp: float, stains: Stains) -> NDArray[np.uint16]:
    """Instance numbers from 1; 0 is no nucleus."""
    if mpp > MAX_MPP:
        raise InputError(
            f"Nuclei are too small to segment at {mpp:g} um per pixel. Use tiles at {MAX_MPP:g} um or finer.",
            "too_coarse_for_nuclei",
        )
    mask = _nuclear_pixels(tile, mpp, stains)
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(mask), SEED_SMOOTHING_UM / mpp)
    seeds, _ = ndimage.label(local_maxima(depth) & mask, np.ones((3, 3)))
    instances = relabel_sequential(watershed(-depth, seeds, mask=mask))[0]
    if instances.max() > np.iinfo(np.uint16).max:
        raise InputError("A tile holds over 65,535 nuclei. Use smaller tiles.", "too_large")
    return np.asarray(instances, np.uint16)


def _nuclear_pixels(tile: RGB, mpp: float, stains: Stains) -> Mask:
    stain = ndimage.gaussian_filter(haematoxylin(tile, stains), SMOOTHING_UM / mpp)
    tissue = tissue_mask(tile)
    if not tissue.any():
        return tissue
    # Over tissue only: with glass included, Otsu would separate tissue from glass.
    mask = stain > max(threshold_otsu(stain[tissue]), MIN_HAEMATOXYLIN)
    mask = remove_small_holes(mask, max_size=math.floor(MAX_HOLE_UM2 / mpp**2))
    mask = ndimage.binary_opening(np.pad(mask, 1, mode="edge"))[1:-1, 1:-1]
    return np.asarray(remove_small_objects(mask, max_size=math.floor(MIN_NUCLEUS_UM2 / mpp**2)))
