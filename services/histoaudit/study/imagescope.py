"""Reads Aperio ImageScope annotation XML."""

import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from histoaudit.study.drawings import MAX_COORDINATE_PX, Drawing, bad_file, made_valid, without_holes

ALGORITHM_LAYER = "3"  # repeats an outline without its holes
FREEHAND, RECTANGLE, ELLIPSE = "0", "1", "2"
SHAPES_WITHOUT_AREA = ("3", "4", "5")  # arrow, ruler, counter
ELLIPSE_VERTICES = 256
DEFAULT_LAYER_NAME = re.compile(r"(Layer \d+)?")


def imagescope_drawing(path: Path, root: Element) -> Drawing:
    layers = [layer for layer in root if layer.get("Type") != ALGORITHM_LAYER]
    regions = [(number, region) for number, layer in enumerate(layers) for region in layer.iterfind("Regions/Region")]
    if not regions and root.find(".//Region") is not None:
        raise bad_file(path, "has regions, but none in a drawn layer. Export the drawn layers.")
    drawn = [(number, region, shape) for number, region in regions if (shape := _shape(path, region)) is not None]
    areas, repaired = made_valid(path, [shape for _, _, shape in drawn])
    layer_of = np.array([number for number, _, _ in drawn], int)
    is_hole = np.array(
        [region.get("NegativeROA", "0").strip().lower() in ("1", "true") for _, region, _ in drawn], bool
    )
    for number in np.unique(layer_of[is_hole]):
        if not (outlines := (layer_of == number) & ~is_hole).any():
            raise bad_file(
                path,
                f"layer {layers[number].get('Id')} has negative regions but no outline to take them from. "
                "Draw them in the layer of the outline.",
            )
        areas[outlines] = without_holes(areas[outlines], areas[(layer_of == number) & is_hole])
    names = [
        _class_name(layers[number], region)
        for (number, region, _), hole in zip(drawn, is_hole, strict=True)
        if not hole
    ]
    return Drawing(areas[~is_hole], names, repaired, len(regions) - len(drawn))


def points_of(path: Path, vertices: Iterable[Element], shape_name: str) -> NDArray[np.float64]:
    """Both ImageScope and ASAP write decimal commas in some countries."""
    try:
        points = np.array([float(vertex.attrib[axis].replace(",", ".")) for vertex in vertices for axis in "XY"])
    except KeyError, ValueError:
        points = np.array([np.nan])
    if not (np.abs(points) <= MAX_COORDINATE_PX).all():
        raise bad_file(path, f"{shape_name} has a vertex that is not a number of pixels. Draw it again.")
    return points.reshape(-1, 2)


def _class_name(layer: Element, region: Element) -> str:
    """Labs name a class in the layer's name, in its first attribute, or in each region's text."""
    name = layer.get("Name", "").strip()
    if not DEFAULT_LAYER_NAME.fullmatch(name):
        return name
    described = ""
    if (attribute := layer.find("Attributes/Attribute")) is not None:
        heading = attribute.get("Name", "").strip()
        described = attribute.get("Value", "").strip() or ("" if heading == "Description" else heading)
    return described or region.get("Text", "").strip() or name or f"Layer {layer.get('Id', '1')}"


def _shape(path: Path, region: Element) -> BaseGeometry | None:
    kind, name = region.get("Type", FREEHAND), f"region {region.get('Id')}"
    if kind in SHAPES_WITHOUT_AREA:
        return None
    if kind not in (FREEHAND, RECTANGLE, ELLIPSE):
        raise bad_file(path, f"{name} has the unknown type '{kind}'. Draw it again.")
    points = points_of(path, region.iter("Vertex"), name)
    if kind == ELLIPSE and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
        return shapely.Polygon(points.mean(axis=0) + np.c_[np.cos(angles), np.sin(angles)] * np.ptp(points, axis=0) / 2)
    if kind == RECTANGLE and len(points) == 2:
        return shapely.MultiPoint(points).envelope
    return shapely.Polygon(points) if len(points) >= 3 else None
