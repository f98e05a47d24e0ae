"""HoVer maps: each nucleus pixel's offset from its nucleus's centre. They jump where two nuclei touch."""

import numba
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.morphology import remove_small_objects
from skimage.segmentation import watershed

from histoaudit.imaging.arrays import Floats, Mask
from histoaudit.imaging.nuclei import Instances

MAPS_MPP = 0.25  # the published post-processing, whose constants follow, counts pixels of this size
SOBEL_PX = 21
EDGE_STRENGTH = 0.4
MAX_SPECK_PX = 9
MARKER_OPENING = np.array([[0, 0, 1, 0, 0], [1] * 5, [1] * 5, [1] * 5, [0, 0, 1, 0, 0]], bool)

SMOOTHING = np.polynomial.polynomial.polypow([0.5, 0.5], SOBEL_PX - 1)
SLOPE = np.convolve(np.polynomial.polynomial.polypow([0.5, 0.5], SOBEL_PX - 2), [-1, 1])


def instances_from(nuclear: Mask, offsets: Floats) -> Instances:
    """Splits the nuclear pixels along the steps in `offsets`, which is (2, height, width): across, then down."""
    nuclear = remove_small_objects(nuclear, max_size=MAX_SPECK_PX)
    if not nuclear.any():
        return np.zeros(nuclear.shape, np.int32)
    edges = np.maximum(_falling(offsets[0], axis=1), _falling(offsets[1], axis=0))
    cores = ndimage.binary_opening(np.pad(_filled(nuclear & (edges < EDGE_STRENGTH)), 2, "edge"), MARKER_OPENING)
    markers, _ = ndimage.label(remove_small_objects(cores[2:-2, 2:-2], max_size=MAX_SPECK_PX))
    depth = (edges - 1) * nuclear
    for axis in (0, 1):
        depth = ndimage.correlate1d(depth, [0.25, 0.5, 0.25], axis, mode="mirror")
    return np.asarray(watershed(depth, markers, mask=nuclear), np.int32)


def _falling(offsets: Floats, axis: int) -> Floats:
    """From 0 where the offset rises most, as it does inside a nucleus, to 1 where it falls most."""
    smooth = ndimage.correlate1d(offsets, SMOOTHING, 1 - axis, mode="mirror")
    slope = ndimage.correlate1d(smooth, SLOPE, axis, mode="mirror")
    return np.asarray((slope.max() - slope) / (np.ptp(slope) or 1))


def _filled(mask: Mask) -> Mask:
    """As ndimage.binary_fill_holes, which floods one pixel a pass and is many times slower."""
    gaps, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return np.asarray(gaps[1:-1, 1:-1] != gaps[0, 0])


@numba.njit(nogil=True, cache=True)
def offsets_of(instances: Instances) -> NDArray[np.float32]:
    """The maps that a perfect network would give: -1 on a nucleus's first column or row, and 1 on its last."""
    count = instances.max() + 1
    areas, sums = np.zeros(count), np.zeros((count, 2))
    first, last = np.full((count, 2), np.inf), np.zeros((count, 2))
    rows, columns = np.nonzero(instances)
    for y, x in zip(rows, columns):  # noqa: B905 (numba has no `strict`)
        number = instances[y, x]
        areas[number] += 1
        for axis, place in enumerate((x, y)):
            sums[number, axis] += place
            first[number, axis], last[number, axis] = min(first[number, axis], place), max(last[number, axis], place)
    offsets = np.zeros((2, *instances.shape), np.float32)
    for y, x in zip(rows, columns):  # noqa: B905
        number = instances[y, x]
        for axis, place in enumerate((x, y)):
            centre = sums[number, axis] / areas[number]
            reach = last[number, axis] - centre if place > centre else centre - first[number, axis]
            offsets[axis, y, x] = (place - centre) / max(reach, 0.5)
    return offsets
