"""What `predict` and the gateway's worker both do around the scoring of a slide."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.permits import GEOJSON_FILE, HEATMAP_FILE, TILES_FILE
from histoaudit.core.predictions import ScoredSlide
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.study_result import Predictor
from histoaudit.core.tables import encode_table
from histoaudit.report.heatmaps import heatmap_geojson, heatmap_png
from histoaudit.study.aggregation import slide_scores
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.scope import outlines_for


def scored_feature_file(
    model: RegisteredModel,
    path: Path,
    slide_mpp: float | None,
    annotation: Path | None,
    by_heads: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> ScoredSlide:
    """`by_heads` gets all the file's features, and the rows to score."""
    from histoaudit.study.feature_files import read_feature_file

    predictor = model.predictor
    assert predictor.bags is not None
    read, within = read_feature_file(path, slide_mpp, predictor.bags.tile_level0_px), str(predictor.within)
    if read.kind != predictor.bags.files:
        raise InputError(f"{path}: holds {read.kind}, but the model takes {predictor.bags.files}.", "wrong_features")
    boxes = tile_boxes(read.corners_level0[:, 0], read.corners_level0[:, 1], read.side_level0_px)
    wanted = outlines_for(predictor, annotation).holds(within, boxes) if annotation else np.ones(len(boxes), bool)
    if not wanted.any():
        raise InputError(f"{path}: has no tile inside outlines of {within}. Check {annotation}.", "no_tiles")
    tiles, score = pooled(predictor, read.corners_level0[wanted], by_heads(read.features, np.flatnonzero(wanted)))
    return ScoredSlide(model, tiles, score, read.side_level0_px, read.grid_shape, read.tile_map())


def bag_sizes(predictor: Predictor, tiles: int) -> np.ndarray:
    """The slide is one bag, or each tile is."""
    return np.array([tiles], np.intp) if predictor.scores_bags else np.ones(tiles, np.intp)


def no_tiles(predictor: Predictor, annotation: Path | None) -> SlideError:
    where = f" inside outlines of {predictor.within}" if annotation else ""
    return SlideError(f"has no usable tile{where}. Check that it shows H&E tissue there.", "no_tiles")


def pooled(predictor: Predictor, corners: np.ndarray, scores: np.ndarray) -> tuple[pd.DataFrame, float]:
    """The tiles' table, and the slide's score. Heads give three columns: the bag's score, the tile's, its attention."""
    table, scores = pd.DataFrame(corners, columns=["x", "y"]), scores.astype(float)
    if predictor.scores_bags:
        return table.assign(score=scores[:, 1], attention=scores[:, 2]), float(scores[0, 0])
    table = table.assign(score=scores[:, 1] if predictor.bags else scores)
    return table, slide_scores(table.assign(patient="", slide=""), how=predictor.aggregate)["score"].item()


def beyond_scope(predictor: Predictor, annotation: Path | None) -> str:
    if predictor.within and not annotation:
        return "This score is of all tissue, which the audit does not cover."
    return ""


def regional_files(scored: ScoredSlide) -> dict[str, Iterable[bytes]]:
    """Each in parts, so that the GeoJSON never waits in memory."""
    table = encode_table(scored.tiles, "scores", side_level0_px=scored.side_level0_px)
    return {HEATMAP_FILE: [heatmap_png(scored)], GEOJSON_FILE: heatmap_geojson(scored), TILES_FILE: [table]}
