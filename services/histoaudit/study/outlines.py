"""A pathologist's outlines, and which tiles they hold."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.geometry.base import BaseGeometry

from histoaudit.study.text import folded

OUTSIDE = "outside"
BOUNDARY = "boundary"

Boxes = NDArray[np.object_]


def tile_boxes(x_level0: ArrayLike, y_level0: ArrayLike, side_px: int) -> Boxes:
    x, y = np.asarray(x_level0, float), np.asarray(y_level0, float)
    return np.asarray(shapely.box(x, y, x + side_px, y + side_px))


@dataclass(frozen=True)
class Outlines:
    """The area of each class in level-0 pixels, with its holes taken out."""

    areas: Mapping[str, BaseGeometry]
    repaired: int = 0
    without_area: int = 0

    def __post_init__(self) -> None:
        for area in self.areas.values():
            shapely.prepare(area)

    def find(self, name: str) -> str | None:
        return next((found for found in self.areas if folded(found) == folded(name)), None)

    def holds(self, name: str, boxes: Boxes) -> NDArray[np.bool_]:
        """Which boxes lie wholly inside the class."""
        found = self.find(name)
        return np.zeros(len(boxes), bool) if found is None else np.asarray(shapely.covers(self.areas[found], boxes))

    def overlaps(self, boxes: Boxes, only: str | None = None) -> NDArray[np.bool_]:
        """Which boxes share area with an outline. Sharing an edge does not count."""
        # Shrunk boxes keep to the prepared test; `touches` would walk every vertex for every box.
        inner = shapely.box(*(shapely.bounds(boxes) + np.array([1, 1, -1, -1]) * 1e-6).T)
        hit = np.zeros(len(boxes), bool)
        for name, area in self.areas.items():
            if only is None or name == self.find(only):
                hit |= shapely.intersects(area, inner)
        return hit

    def miss(self, width_px: int, height_px: int) -> bool:
        """True if there are outlines and none lies on a slide of this size."""
        return bool(self.areas) and not self.overlaps(np.array([shapely.box(0, 0, width_px, height_px)]))[0]

    def lie_on_glass(self, boxes: Boxes, is_tissue: NDArray[np.bool_]) -> bool:
        """True if the slide has tissue, and the outlines touch other tiles only."""
        return bool(self.areas) and bool(is_tissue.any()) and not self.overlaps(boxes[is_tissue]).any()

    def classes(self, boxes: Boxes) -> NDArray[np.object_]:
        """The class that wholly holds each box (the smallest, where they nest), OUTSIDE or BOUNDARY."""
        names = np.where(self.overlaps(boxes), BOUNDARY, OUTSIDE).astype(object)
        for name in sorted(self.areas, key=lambda name: -self.areas[name].area):
            names[self.holds(name, boxes)] = name
        return names
