"""Reads the outlines of nuclei, or of any feature: HoVer-Net's JSON, QuPath's GeoJSON and ImageScope's XML."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.errors import ShapelyError
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from histoaudit.core.errors import InputError
from histoaudit.core.files import open_text
from histoaudit.study.imagescope import MAX_COORDINATE_PX, named_shapes

SHAPE_SUFFIXES = (".json", ".geojson", ".xml")
MAX_JSON_BYTES = 2 << 30
AREAS = ("Polygon", "MultiPolygon")
FOUND_OBJECTS = ("detection", "cell", "PathDetectionObject", "PathCellObject")
CELLS = ("cell", "PathCellObject")
ROUNDING_PX = 0.5


@dataclass(frozen=True)
class NamedShapes:
    areas: NDArray[np.object_]  # in level-0 pixels
    names: list[str]  # empty for a shape without a class


@dataclass(frozen=True, slots=True)
class _Object:
    area: BaseGeometry | None
    name: str | int  # HoVer-Net gives numbers
    kind: str = ""


@dataclass(frozen=True)
class SlideFacts:
    width_px: int
    height_px: int
    objective_power: float | None
    origin_px: tuple[int, int] = (0, 0)  # which QuPath counts from


def read_shapes(path: Path, slide: SlideFacts, numbered_types: Sequence[str] | None) -> NamedShapes:
    """`numbered_types` names HoVer-Net's type numbers. None says that types do not matter."""
    if path.suffix.lower() == ".xml":
        objects = [_Object(area, name) for name, area in named_shapes(path)[0]]
        areas = _areas(path, objects)
    elif isinstance(document := _parse(path), dict) and "nuc" in document:
        objects = _objects(path, list(document["nuc"].values()) if isinstance(document["nuc"], dict) else None)
        # Its contours run through the centres of a nucleus's outermost pixels.
        grown = shapely.buffer(_areas(path, objects), ROUNDING_PX, cap_style="square", join_style="bevel")
        scale = _level0_scale(path, document.get("mag"), slide)
        areas = shapely.transform(grown, lambda xy: (xy + ROUNDING_PX) * scale)
    else:
        objects = _objects(path, document.get("features") if isinstance(document, dict) else document)
        # Beside detections, an annotation is the region in which they were sought.
        objects = [each for each in objects if each.kind in FOUND_OBJECTS] or objects
        areas = shapely.transform(_areas(path, objects), lambda xy: xy + slide.origin_px)
    kept = ~shapely.is_empty(areas)
    _require_on_slide(path, areas[kept], slide)
    names = [_type_name(path, each.name, numbered_types) for each, keep in zip(objects, kept, strict=True) if keep]
    return NamedShapes(areas[kept], names)


def _parse(path: Path) -> Any:
    with open_text(path, MAX_JSON_BYTES) as file:
        text = file.read()
    try:
        return json.loads(text, object_hook=_compacted)
    except (
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
        RecursionError,
        ShapelyError,
    ) as error:
        cause = error if isinstance(error, json.JSONDecodeError) else "a shape in it is malformed"
        raise InputError(
            f"{path}: is not HoVer-Net's JSON or QuPath's GeoJSON ({cause}). Export it again.", "bad_shapes"
        ) from None


def _compacted(fields: dict[str, Any]) -> Any:
    """Called as each object is parsed. As lists of numbers, a slide's nuclei would take many gigabytes."""
    if "contour" in fields:
        points = np.array(fields["contour"], float).reshape(-1, 2)
        outline = shapely.Polygon(points) if len(points) > 2 else shapely.MultiPoint(points).convex_hull
        return _Object(outline, int(fields.get("type") or 0))
    if fields.get("type") != "Feature":
        return fields
    properties = fields.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or str(fields.get("id"))
    geometry = fields.get("nucleusGeometry") or (None if kind in CELLS else fields["geometry"])
    classes = properties.get("classification") or {}
    name = classes if isinstance(classes, str) else classes.get("name") or ": ".join(classes.get("names", ()))
    return _Object(shape(geometry) if geometry and geometry["type"] in AREAS else None, str(name).strip(), kind)


def _objects(path: Path, found: Any) -> list[_Object]:
    objects = [found] if isinstance(found, _Object) else found
    if not isinstance(objects, list) or not all(isinstance(each, _Object) for each in objects):
        raise InputError(
            f"{path}: holds neither HoVer-Net's 'nuc' with contours nor GeoJSON features. Export it again.",
            "bad_shapes",
        )
    return objects


def _areas(path: Path, objects: Sequence[_Object]) -> NDArray[np.object_]:
    areas = np.array([each.area for each in objects], object)
    if without := np.count_nonzero(shapely.is_missing(areas)):
        raise InputError(
            f"{path}: {without} of its {len(areas)} objects are points, lines or cells without a nucleus, which "
            "cannot be masked. Export outlines only.",
            "bad_shapes",
        )
    if not (np.abs(shapely.get_coordinates(areas)) <= MAX_COORDINATE_PX).all():
        raise InputError(f"{path}: has a vertex that is not a number of pixels. Export it again.", "bad_shapes")
    invalid = ~shapely.is_valid(areas)
    areas[invalid] = shapely.make_valid(areas[invalid], method="structure")
    return areas


def _level0_scale(path: Path, magnification: Any, slide: SlideFacts) -> float:
    """HoVer-Net writes a whole slide's nuclei at the magnification that it worked at, and a tile's with none."""
    if magnification is None:
        return 1.0
    if slide.objective_power is None or not isinstance(magnification, int | float) or not magnification > 0:
        raise InputError(
            f"{path}: counts pixels at a magnification of {magnification}, which cannot be related to the slide's "
            f'({slide.objective_power or "not stated"}). If they are level-0 pixels, set "mag" to null.',
            "unknown_scale",
        )
    return float(slide.objective_power / magnification)


def _require_on_slide(path: Path, areas: NDArray[np.object_], slide: SlideFacts) -> None:
    off = np.count_nonzero(
        ~shapely.intersects(shapely.box(0, 0, slide.width_px, slide.height_px), shapely.envelope(areas))
    )
    if off > 0.01 * len(areas):
        raise InputError(
            f"{path}: {off} of its {len(areas)} shapes lie beyond the slide's {slide.width_px} x {slide.height_px} "
            "px. Check that they belong together, and that it counts level-0 pixels.",
            "outlines_miss_slide",
        )


def _type_name(path: Path, name: str | int, numbered_types: Sequence[str] | None) -> str:
    if numbered_types is None or not name:
        return ""
    if isinstance(name, str):
        return name
    if not 0 < name <= len(numbered_types):
        raise InputError(
            f"{path}: has nuclei of type {name}, and {len(numbered_types)} types are named. The numbers mean "
            "different types in each checkpoint, so name types 1, 2, ... in order (--types, or 'types' under "
            "'nuclei'), or write 'pannuke'.",
            "unnamed_types",
        )
    return numbered_types[name - 1]
