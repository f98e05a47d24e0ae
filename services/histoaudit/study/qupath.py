"""QuPath's GeoJSON. Coordinates are level-0 pixels."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histoaudit.core.nuclei import UNTYPED_COLOUR, type_colour

DECIMALS = 2

Colour = tuple[int, int, int]


@dataclass(frozen=True)
class Feature:
    area: BaseGeometry
    class_name: str = ""
    colour: Colour = UNTYPED_COLOUR
    measurements: Mapping[str, float] = field(default_factory=dict)
    name: str = ""


def nucleus_features(
    areas: Iterable[BaseGeometry], numbers: Iterable[int], types: Sequence[str], first_instance: int = 1
) -> Iterator[Feature]:
    """`numbers` are type numbers from 1, or 0 for none."""
    for instance, (area, number) in enumerate(zip(areas, numbers, strict=True), first_instance):
        yield Feature(area, types[number - 1] if number else "", type_colour(number), {"instance": instance})


def write_geojson(
    file: BinaryIO, features: Iterable[Feature], object_type: str = "detection", origin_px: tuple[int, int] = (0, 0)
) -> None:
    file.writelines(geojson_parts(features, object_type, origin_px))


def geojson_parts(features: Iterable[Feature], object_type: str, origin_px: tuple[int, int]) -> Iterator[bytes]:
    """One feature at a time, so that a whole slide's nuclei never wait in memory.

    QuPath counts from `origin_px`, the corner of the scanned area.
    """
    yield b'{"type":"FeatureCollection","features":['
    for number, feature in enumerate(features):
        properties: dict[str, Any] = {"objectType": object_type, "measurements": feature.measurements}
        if feature.name:
            properties["name"] = feature.name
        if feature.class_name:
            properties["classification"] = {"name": feature.class_name, "color": feature.colour}
        geometry = shapely.to_geojson(shapely.transform(feature.area, lambda xy: np.round(xy - origin_px, DECIMALS)))
        text = f'{{"type":"Feature","geometry":{geometry},"properties":{json.dumps(properties)}}}'
        yield (f",\n{text}" if number else f"\n{text}").encode()
    yield b"\n]}\n"
