"""Parses QuPath's GeoJSON, old and new, and HoVer-Net's JSON into one list of objects."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.errors import ShapelyError
from shapely.geometry import shape
from shapely.geometry.base import BaseGeometry

from histoaudit.core.files import open_text
from histoaudit.study.drawings import bad_file

CELLS = ("cell", "PathCellObject")
FOUND_KINDS = ("detection", "tile", "PathDetectionObject", "PathTileObject", *CELLS)
MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError, RecursionError, ShapelyError)


@dataclass(frozen=True, slots=True)
class JsonObject:
    area: BaseGeometry | None  # of a cell, its nucleus; None for points and lines
    name: str | int  # HoVer-Net gives numbers
    is_found: bool  # by a program, not drawn by a person


@dataclass(frozen=True)
class JsonFile:
    objects: list[JsonObject]
    from_hovernet: bool = False
    magnification: object = None


def read_json(path: Path, limit_bytes: int) -> JsonFile:
    with open_text(path, limit_bytes) as file:
        text = file.read()
    try:
        with np.errstate(invalid="ignore"):
            document = json.loads(text, object_hook=_compacted)
    except MALFORMED as error:
        cause = (
            error if isinstance(error, json.JSONDecodeError) else "a shape in it is malformed, or it is nested too deep"
        )
        raise bad_file(path, f"is not QuPath's GeoJSON or HoVer-Net's JSON ({cause}). Export it again.") from None
    if isinstance(document, dict) and isinstance(document.get("nuc"), dict):
        return JsonFile(_objects(path, list(document["nuc"].values())), True, document.get("mag"))
    return JsonFile(_objects(path, document.get("features") if isinstance(document, dict) else document))


def _compacted(fields: dict[str, Any]) -> Any:
    """Called as each object is parsed. As lists of numbers, a slide's nuclei would take many gigabytes."""
    if isinstance(fields.get("contour"), list):
        points = np.array(fields["contour"], float).reshape(-1, 2)
        outline = shapely.Polygon(points) if len(points) > 2 else shapely.MultiPoint(points)
        return JsonObject(outline, int(fields.get("type") or 0), True)
    if fields.get("type") != "Feature":
        return fields
    properties = fields.get("properties") or {}
    kind = properties.get("objectType") or properties.get("object_type") or str(fields.get("id"))
    geometry = fields.get("nucleusGeometry") or (None if kind in CELLS else fields["geometry"])
    classes = properties.get("classification") or {}
    name = classes if isinstance(classes, str) else classes.get("name") or ": ".join(classes.get("names", ()))
    return JsonObject(_area(shape(geometry)) if geometry else None, str(name).strip(), kind in FOUND_KINDS)


def _area(geometry: BaseGeometry) -> BaseGeometry | None:
    if isinstance(geometry, shapely.Polygon | shapely.MultiPolygon):
        return geometry
    parts = [part for part in shapely.get_parts(shapely.get_parts(geometry)) if isinstance(part, shapely.Polygon)]
    return shapely.MultiPolygon(parts) if parts else None


def _objects(path: Path, found: Any) -> list[JsonObject]:
    objects = [found] if isinstance(found, JsonObject) else found
    if not isinstance(objects, list) or not all(isinstance(each, JsonObject) for each in objects):
        raise bad_file(path, "holds neither GeoJSON features nor HoVer-Net's 'nuc' with contours. Export it again.")
    return objects
