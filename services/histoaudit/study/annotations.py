"""Reads a slide's annotation in any of the three formats, and gives its classes the study's meaning."""

import codecs
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histoaudit.core.errors import InputError
from histoaudit.core.files import require_file
from histoaudit.study.annotation_spec import UNCLASSIFIED, AnnotationSpec
from histoaudit.study.drawings import MAX_VERTICES, Drawing, bad_file, made_valid, without_holes
from histoaudit.study.json_objects import read_json
from histoaudit.study.outlines import Outlines
from histoaudit.study.text import folded
from histoaudit.study.xml_drawings import xml_drawing

MAX_ANNOTATION_BYTES = 128 << 20
MAX_JSON_CONTAINERS = 3 * MAX_VERTICES  # detections may come with the outlines

Origin = Callable[[], tuple[int, int]]


def read_outlines(path: Path, origin_px: Origin = lambda: (0, 0), spec: AnnotationSpec | None = None) -> Outlines:
    """`origin_px` gives the corner of the slide's scanned area. It is called only for a file that counts from there."""
    spec = spec or AnnotationSpec()
    drawing = read_drawing(path, origin_px if spec.qupath_origin == "scanned" else lambda: (0, 0))
    if (drawing.without_area or drawing.repaired) and shapely.is_empty(drawing.areas).all():
        raise bad_file(path, "has only points and lines, which enclose nothing. Draw closed outlines, or remove them.")
    roles = np.array([spec.role_of(name) for name in drawing.names], object)
    areas, taken_out = drawing.areas.copy(), (roles == "hole") | (roles == "unlabelled")
    if (roles == "hole").any() and not (roles == "class").any():
        raise bad_file(path, "has exclusions but no outline to take them from. Draw the outline too.")
    areas[roles == "class"] = without_holes(areas[roles == "class"], areas[taken_out])
    spellings: dict[str, str] = {}
    parts: dict[str, list[BaseGeometry]] = defaultdict(list)
    for name, area, role in zip(drawing.names, areas, roles, strict=True):
        if role in ("class", "unlabelled") and not area.is_empty:
            merged = spec.class_of(name or UNCLASSIFIED)
            parts[spellings.setdefault(folded(merged), merged)].append(area)
    merged_areas = {name: shapely.union_all(shapes) for name, shapes in parts.items()}
    return Outlines(merged_areas, drawing.repaired, drawing.without_area)


def read_drawing(path: Path, origin_px: Origin) -> Drawing:
    require_file(path, MAX_ANNOTATION_BYTES)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).", "unreadable_file") from None
    if not data.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        return xml_drawing(path, data)
    if data.count(b"[") + data.count(b"{") > MAX_JSON_CONTAINERS:
        raise InputError(f"{path}: has over {MAX_VERTICES:,} vertices. Export the annotations alone.", "too_large")
    objects = read_json(path, MAX_ANNOTATION_BYTES).objects
    if objects and not (objects := [each for each in objects if not each.is_found]):
        raise bad_file(path, "has only cells or detections. Export the annotations that a person drew.")
    drawn = [(each.area, str(each.name)) for each in objects if each.area is not None]
    areas, repaired = made_valid(path, [area for area, _ in drawn])
    origin = origin_px()
    shifted = shapely.transform(areas, lambda xy: xy + origin)
    return Drawing(shifted, [name for _, name in drawn], repaired, len(objects) - len(drawn))
