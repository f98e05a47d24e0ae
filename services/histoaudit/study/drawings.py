"""What every annotation format is read into, and the limits and repairs that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histoaudit.core.errors import InputError

MAX_COORDINATE_PX = 1e8
MAX_VERTICES = 1_000_000
MAX_CROSSINGS = 50_000
MAX_NEIGHBOURS_PER_EDGE = 30
PAIRS_AT_ONCE = 4_000_000
FEW_VERTICES = 300  # too few to cross MAX_CROSSINGS times

Areas = NDArray[np.object_]


@dataclass(frozen=True)
class Drawing:
    """A file's shapes, each valid and without its holes."""

    areas: Areas
    names: list[str]  # empty for a shape without a class
    repaired: int = 0
    without_area: int = 0  # points, lines and rulers, which are left out


def bad_file(path: Path, message: str) -> InputError:
    return InputError(f"{path}: {message}", "bad_annotation")


def made_valid(path: Path, shapes: Sequence[BaseGeometry], few: bool = True) -> tuple[Areas, int]:
    """A self-crossing outline keeps all that it encloses. `few` shapes will be merged, and must be simple enough."""
    areas = np.array(shapes, object)
    if not (np.abs(shapely.get_coordinates(areas)) <= MAX_COORDINATE_PX).all():
        raise bad_file(path, "has a vertex that is not a number of pixels. Export it again.")
    invalid = ~shapely.is_valid(areas)
    large = shapely.get_num_coordinates(areas) > FEW_VERTICES
    _require_simple(path, areas if few else areas[invalid & large])
    areas[invalid] = shapely.make_valid(areas[invalid], method="structure", keep_collapsed=False)
    return areas, int(invalid.sum())


def without_holes(shapes: Areas, holes: Areas) -> Areas:
    """An outline drawn inside a hole is an island, and stays."""
    cut, tree = shapes.copy(), shapely.STRtree(holes)
    for index, shape in enumerate(shapes):
        if cutting := [hole for hole in holes[tree.query(shape)] if not hole.contains_properly(shape)]:
            cut[index] = shape.difference(shapely.union_all(cutting))
    return cut


def _require_simple(path: Path, areas: Areas) -> None:
    """Repairing and merging take time by the crossings, of which a scribble has the square of its vertices."""
    points, ring = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(areas)), return_index=True)
    if len(points) > MAX_VERTICES:
        raise InputError(f"{path}: has over {MAX_VERTICES:,} vertices. Simplify its outlines.", "too_large")
    if len(points) <= FEW_VERTICES:
        return
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[ring[:-1] == ring[1:]])
    if _is_tangled(np.asarray(edges)):
        raise InputError(f"{path}: its outlines cross over {MAX_CROSSINGS:,} times. Simplify them.", "too_large")


def _is_tangled(edges: Areas) -> bool:
    """Stops as soon as too many edges cross, or lie so close together that testing them would take as long."""
    tree, step = shapely.STRtree(edges), max(8, PAIRS_AT_ONCE // len(edges))
    pairs = crossings = 0
    for start in range(0, len(edges), step):
        ours, theirs = tree.query(edges[start : start + step])
        pairs += len(ours)
        if pairs > MAX_NEIGHBOURS_PER_EDGE * len(edges) + 10 * MAX_CROSSINGS:
            return True
        later = np.flatnonzero(theirs > start + ours + 1)
        for part in np.split(later, range(MAX_CROSSINGS, len(later), MAX_CROSSINGS)):
            crossings += shapely.crosses(edges[start + ours[part]], edges[theirs[part]]).sum()
            if crossings > MAX_CROSSINGS:
                return True
    return False
