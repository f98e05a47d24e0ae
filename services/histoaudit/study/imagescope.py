"""Reads Aperio ImageScope annotation XML."""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
import shapely
from defusedxml import DefusedXmlException, ElementTree
from shapely.geometry.base import BaseGeometry

from histoaudit.core.errors import InputError
from histoaudit.core.files import require_file
from histoaudit.study.outlines import Outlines
from histoaudit.study.text import folded

MAX_XML_BYTES = 64 << 20
MAX_COORDINATE_PX = 1e8
ALGORITHM_LAYER = "3"  # repeats an outline without its holes
FREEHAND, RECTANGLE, ELLIPSE = "0", "1", "2"
SHAPES_WITHOUT_AREA = ("3", "4", "5")  # arrow, ruler, counter
ELLIPSE_VERTICES = 256
DEFAULT_LAYER_NAME = re.compile(r"(Layer \d+)?")


def read_imagescope(path: Path) -> Outlines:
    parts: dict[str, list[BaseGeometry]] = defaultdict(list)
    shapes, repaired = named_shapes(path)
    for name, shape in shapes:
        parts[name].append(shape)
    return Outlines({name: shapely.union_all(shapes) for name, shapes in parts.items()}, repaired)


def named_shapes(path: Path) -> tuple[list[tuple[str, BaseGeometry]], int]:
    """Each outline with its class and without its holes, and how many had to be repaired."""
    shapes = []
    spellings: dict[str, str] = {}
    repaired = 0
    for layer in _layers(path):
        outlines: list[tuple[str, BaseGeometry]] = []
        holes: list[BaseGeometry] = []
        for region in layer.iterfind("Regions/Region"):
            if (shape := _shape(path, region)) is None:
                continue
            if not shape.is_valid:
                shape = shapely.make_valid(shape, method="structure", keep_collapsed=False)
                repaired += 1
            if region.get("NegativeROA", "0").strip().lower() in ("1", "true"):
                holes.append(shape)
            elif not shape.is_empty:
                outlines.append((_class_name(layer, region), shape))
        if holes and not outlines:
            raise InputError(
                f"{path}: layer {layer.get('Id')} has negative regions but no outline to take them from. "
                "Draw them in the layer of the outline.",
                "bad_annotation",
            )
        tree = shapely.STRtree(holes)
        shapes += [(spellings.setdefault(folded(name), name), _without_holes(shape, tree)) for name, shape in outlines]
    return shapes, repaired


def _layers(path: Path) -> list[Element]:
    require_file(path, MAX_XML_BYTES)
    try:
        root = ElementTree.parse(path).getroot()
    except DefusedXmlException:
        raise InputError(f"{path}: declares XML entities, which are refused. Remove them.", "bad_annotation") from None
    except (ParseError, ValueError, LookupError, OSError) as error:
        raise InputError(f"{path}: is not ImageScope XML ({error}). Export it again.", "bad_annotation") from None
    # HALO shares the root tag, and would otherwise read as a slide without outlines.
    tool = "HALO" if root is not None and root.find(".//V") is not None else "another tool"
    if root is None or root.tag != "Annotations" or tool == "HALO" or any(c.tag != "Annotation" for c in root):
        raise InputError(f"{path}: is from {tool}, not ImageScope. Export it as ImageScope XML.", "bad_annotation")
    layers = [layer for layer in root if layer.get("Type") != ALGORITHM_LAYER]
    drawn = sum(len(layer.findall("Regions/Region")) for layer in layers)
    if not drawn and root.find(".//Region") is not None:
        raise InputError(f"{path}: has regions, but none in a drawn layer. Export the drawn layers.", "bad_annotation")
    return layers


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
    kind = region.get("Type", FREEHAND)
    if kind in SHAPES_WITHOUT_AREA:
        return None
    try:
        points = np.array(
            [[float(vertex.attrib[axis].replace(",", ".")) for axis in "XY"] for vertex in region.iter("Vertex")]
        )
    except (KeyError, ValueError):
        points = np.array([np.nan])
    if kind not in (FREEHAND, RECTANGLE, ELLIPSE) or not (np.abs(points) <= MAX_COORDINATE_PX).all():
        raise InputError(
            f"{path}: region {region.get('Id')} has an unknown type or a vertex that is not a number. Draw it again.",
            "bad_annotation",
        )
    if kind == ELLIPSE and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
        return shapely.Polygon(points.mean(axis=0) + np.c_[np.cos(angles), np.sin(angles)] * np.ptp(points, axis=0) / 2)
    if kind == RECTANGLE and len(points) == 2:
        return shapely.MultiPoint(points).envelope
    return shapely.Polygon(points) if len(points) >= 3 else None


def _without_holes(shape: BaseGeometry, holes: shapely.STRtree) -> BaseGeometry:
    """An outline drawn inside a hole is an island, and stays."""
    cutting = [hole for hole in holes.geometries[holes.query(shape)] if not hole.contains_properly(shape)]
    return shape.difference(shapely.union_all(cutting)) if cutting else shape
