"""From nuclei's pixels to their outlines, and back. Pixel (row, column) spans x from column to column + 1."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import find_contours

from histoaudit.imaging.nuclei import Instances, Nuclei, Shape, TypeNumbers

Areas = NDArray[np.object_]  # shapely polygons
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Shapes:
    areas: Areas
    types: TypeNumbers

    def __len__(self) -> int:
        return len(self.areas)

    def where(self, chosen: NDArray[np.bool_] | NDArray[np.intp]) -> Shapes:
        return Shapes(self.areas[chosen], self.types[chosen])

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.areas)

    def painted(self, box: Box, shape: Shape) -> Nuclei:
        """The part of the plane in `box`, as an image of `shape`."""
        near = self.where(np.sort(self._tree.query(shapely.box(*box))))
        numbers = np.zeros(shape, np.int32)
        paint(numbers, box, near.areas)
        return Nuclei.of(numbers, np.insert(near.types, 0, 0)[numbers])


def outlined(nuclei: Nuclei, box: Box) -> Shapes:
    """Outlines that hold exactly the centres of each nucleus's pixels, with the image spread over `box`."""
    areas = np.empty(len(nuclei), object)
    for index, (rows, columns) in enumerate(ndimage.find_objects(nuclei.instances)):
        inside = np.zeros((rows.stop - rows.start + 2, columns.stop - columns.start + 2))
        inside[1:-1, 1:-1] = nuclei.instances[rows, columns] == index + 1
        corner = np.array([columns.start, rows.start]) - 0.5
        rings = [ring[:, ::-1] + corner for ring in find_contours(inside, 0.5, fully_connected="high")]
        areas[index] = (
            shapely.polygons(rings[0]) if len(rings) == 1 else shapely.build_area(shapely.MultiLineString(rings))
        )
    scale = np.subtract(box[2:], box[:2]) / nuclei.instances.shape[::-1]
    return Shapes(shapely.transform(shapely.simplify(areas, 0), lambda xy: xy * scale + box[:2]), nuclei.type_of[1:])


def paint(numbers: Instances, box: Box, areas: Areas, first_number: int = 1) -> None:
    """Numbers the pixels whose centres lie in each area. The smaller of two that overlap lies on top."""
    x, y = (
        box[axis] + (np.arange(count) + 0.5) * (box[axis + 2] - box[axis]) / count
        for axis, count in enumerate(numbers.shape[::-1])
    )
    bounds = shapely.bounds(areas)
    left, right = np.searchsorted(x, bounds[:, 0]), np.searchsorted(x, bounds[:, 2], "right")
    top, bottom = np.searchsorted(y, bounds[:, 1]), np.searchsorted(y, bounds[:, 3], "right")
    for index in np.argsort(-shapely.area(areas), kind="stable").tolist():
        rows, columns = slice(top[index], bottom[index]), slice(left[index], right[index])
        numbers[rows, columns][shapely.intersects_xy(areas[index], x[columns], y[rows, None])] = first_number + index
