"""Annotation files as ASAP and QuPath write them, from (class, points) pairs."""

import json

import numpy as np


def square(x, y, side):
    return np.array([[x, y], [x + side, y], [x + side, y + side], [x, y + side]], float)


def asap_xml(shapes):
    annotations = "\n".join(
        f'<Annotation Name="Annotation {number}" Type="Polygon" PartOfGroup="{name or "None"}"><Coordinates>\n'
        + "\n".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}" />' for order, (x, y) in enumerate(points))
        + "</Coordinates></Annotation>"
        for number, (name, points) in enumerate(shapes)
    )
    return f'<?xml version="1.0"?>\n<ASAP_Annotations><Annotations>{annotations}</Annotations></ASAP_Annotations>'


def geojson(shapes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*points.tolist(), points[0].tolist()]]},
            "properties": {"objectType": "annotation"} | ({"classification": {"name": name}} if name else {}),
        }
        for name, points in shapes
    ]
    return json.dumps({"type": "FeatureCollection", "features": features})
