"""A slide's heatmap and nuclei as QuPath GeoJSON, a part at a time."""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit

from histoaudit.report.figures import NEGATIVE_RGB, POSITIVE_RGB
from histoaudit.study.classes import NEGATIVE, OUT_OF_SCOPE, POSITIVE
from histoaudit.study.file_names import distinct_names
from histoaudit.study.qupath import Feature, geojson_parts, nucleus_features
from histoaudit.viewer.layers import Layers

MAX_SUBJECT_BYTES = 80


def heatmap_geojson(layers: Layers) -> Iterator[bytes]:
    return geojson_parts(_tiles(layers), "tile", layers.slide.origin_px)


def nuclei_geojson(layers: Layers) -> Iterator[bytes]:
    return geojson_parts(_nuclei(layers), "detection", layers.slide.file.origin_px)


def nuclei_file(layers: Layers) -> str:
    return f"{layers.slide_stem}.{distinct_names([layers.source.subject], MAX_SUBJECT_BYTES)[0]}.geojson"


def _tiles(layers: Layers) -> Iterator[Feature]:
    for tile in np.flatnonzero(~np.isnan(layers.audited_scores)).tolist():
        yield _tile(layers, tile, layers.audited_scores[tile])
    for number, batch in enumerate(layers.batches):
        for tile, score in zip(batch, layers.score(number), strict=True):
            yield _tile(layers, tile, score)


def _tile(layers: Layers, tile: int, score: float) -> Feature:
    audit, label = layers.audit, int(layers.labels[tile])
    name, colour = (audit.positive, POSITIVE_RGB) if score >= layers.threshold_logit else (audit.negative, NEGATIVE_RGB)
    if label == OUT_OF_SCOPE:
        name += f" (outside {layers.task.within})"
    if layers.scorers.saw_patient:
        name += " (seen in training)"
    measurements = {"probability": float(expit(score)), "logit": float(score)}
    if label in (POSITIVE, NEGATIVE):
        measurements["label"] = label
    if not np.isnan(layers.attention[tile]):
        measurements["attention"] = float(layers.attention[tile])
    return Feature(layers.slide.annotated.boxes[tile], name, colour, measurements)


def _nuclei(layers: Layers) -> Iterator[Feature]:
    count = 0
    for found in map(layers.nuclei, range(len(layers.blocks))):
        yield from nucleus_features(found.areas, found.types.tolist(), layers.source.types, count + 1)
        count += len(found)
