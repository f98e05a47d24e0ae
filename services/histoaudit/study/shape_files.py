"""Reads the outlines of nuclei, or of any feature: HoVer-Net's JSON, or a file of an annotation's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from histoaudit.core.errors import InputError
from histoaudit.study.annotations import read_drawing
from histoaudit.study.drawings import Drawing, bad_file, made_valid
from histoaudit.study.json_objects import read_json
from histoaudit.study.text import folded, listed

SHAPE_SUFFIXES = (".json", ".geojson", ".xml")
MAX_JSON_BYTES = 2 << 30
HALF_PIXEL = 0.5
MAX_USUAL_NUCLEUS_PX2, MAX_NUCLEUS_PX2 = 150**2, 600**2  # 37 and 150 um across, at 40x
MAX_SHARE_WITHOUT_AREA = 0.2  # QuPath loses some cells' nuclei


@dataclass(frozen=True)
class SlideFacts:
    width_px: int
    height_px: int
    objective_power: float | None
    origin_px: tuple[int, int] = (0, 0)  # which QuPath counts from


def holds_shapes(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SHAPE_SUFFIXES)


def read_nuclei(path: Path, slide: SlideFacts, numbered_types: Sequence[str] | None) -> Drawing:
    """In level-0 pixels. `numbered_types` names HoVer-Net's type numbers; None says that types do not matter."""
    areas, names = _read(path, slide, of_nuclei=True)
    sizes = shapely.area(areas)
    if len(sizes) and (np.median(sizes) > MAX_USUAL_NUCLEUS_PX2 or sizes.max() > MAX_NUCLEUS_PX2):
        raise bad_file(
            path, f"has shapes of up to {sizes.max():,.0f} square pixels, which are no nuclei. Export the nuclei alone."
        )
    return Drawing(areas, [_type_name(path, name, numbered_types) for name in names])


def read_feature(path: Path, slide: SlideFacts) -> Drawing:
    """All that a file outlines, which must be one kind of thing."""
    areas, names = _read(path, slide, of_nuclei=False)
    if len(classes := sorted({folded(name) for name in names if isinstance(name, str)})) > 1:
        raise bad_file(path, f"has outlines of {listed(classes)}, so the feature is unclear. Export its class alone.")
    return Drawing(areas, [""] * len(areas))


def _read(path: Path, slide: SlideFacts, of_nuclei: bool) -> tuple[NDArray[np.object_], list[str | int]]:
    names: Sequence[str | int]
    if path.suffix.lower() == ".xml":
        drawing = read_drawing(path, lambda: slide.origin_px)
        areas, names, without_area = drawing.areas, drawing.names, drawing.without_area
    else:
        areas, names, without_area = _from_json(path, slide, of_nuclei)
    if without_area > MAX_SHARE_WITHOUT_AREA * (len(areas) + without_area):
        raise bad_file(
            path,
            f"{without_area} of its objects are points, lines or cells without a nucleus, which cannot be masked. "
            "Export outlines only.",
        )
    kept = ~shapely.is_empty(areas)
    _require_on_slide(path, areas[kept], slide)
    return areas[kept], [name for name, keep in zip(names, kept, strict=True) if keep]


def _from_json(path: Path, slide: SlideFacts, of_nuclei: bool) -> tuple[NDArray[np.object_], list[str | int], int]:
    file = read_json(path, MAX_JSON_BYTES)
    # Beside nuclei, an annotation is the region in which they were sought.
    objects = [each for each in file.objects if each.is_found] or file.objects
    if len(objects) < len(file.objects) and not of_nuclei:
        raise bad_file(path, "has both annotations and detections, so the feature is unclear. Export one kind alone.")
    shapes = [each.area for each in objects if each.area is not None]
    areas, _ = made_valid(path, shapes, few=False)
    if file.from_hovernet:
        # Its contours run through the centres of a nucleus's outermost pixels, so a thin one has no area.
        flat = shapely.is_empty(areas)
        areas[flat] = shapely.convex_hull(np.array(shapes, object)[flat])
        grown = shapely.buffer(areas, HALF_PIXEL, cap_style="square", join_style="bevel")
        scale = _level0_scale(path, file.magnification, slide)
        areas = shapely.transform(grown, lambda xy: (xy + HALF_PIXEL) * scale)
    else:
        areas = shapely.transform(areas, lambda xy: xy + slide.origin_px)
    return areas, [each.name for each in objects if each.area is not None], len(objects) - len(shapes)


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
