"""Reads the annotation XML of ASAP, in which CAMELYON's outlines come. A shape's group is its class."""

from pathlib import Path
from xml.etree.ElementTree import Element

import shapely

from histoaudit.study.drawings import Drawing, bad_file, made_valid
from histoaudit.study.imagescope import points_of

AREAS = ("Polygon", "Rectangle", "Spline")  # a spline counts as the polygon through its points
WITHOUT_AREA = ("Dot", "PointSet", "Measurement", "None")
NO_GROUP = "None"


def asap_drawing(path: Path, root: Element) -> Drawing:
    shapes, names = [], []
    annotations = list(root.iter("Annotation"))
    for annotation in annotations:
        if (kind := annotation.get("Type")) not in AREAS + WITHOUT_AREA:
            raise bad_file(path, f"'{annotation.get('Name')}' has the unknown type '{kind}'. Draw it again.")
        try:
            ordered = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        except ValueError:
            raise bad_file(path, f"'{annotation.get('Name')}' has an order that is no number. Draw it again.") from None
        points = points_of(path, ordered, f"'{annotation.get('Name')}'")
        if kind in AREAS and len(points) >= 3:
            shapes.append(shapely.Polygon(points))
            group = annotation.get("PartOfGroup", "").strip()
            names.append("" if group == NO_GROUP else group)
    areas, repaired = made_valid(path, shapes)
    return Drawing(areas, names, repaired, len(annotations) - len(shapes))
