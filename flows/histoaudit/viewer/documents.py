"""The JSON that the page draws from. Positions are level-0 pixels, and scores are logits."""

import math
from typing import Any

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from histoaudit.core.atlas import AuditPlaces
from histoaudit.core.nuclei import type_colour
from histoaudit.core.results import KEPT, Audit
from histoaudit.core.study_result import Predictor
from histoaudit.imaging.codec import decode
from histoaudit.imaging.pyramid import PIECE_PX
from histoaudit.report.figures import ATTENTION_RGB, SCORE_RGB, TileExhibit
from histoaudit.report.page import QUESTIONS, STATUSES, VERDICTS
from histoaudit.report.summary import in_plain_words
from histoaudit.study.aggregation import slide_scores
from histoaudit.study.cohort import REGION_COLUMNS, USERS_COLUMN, users_column
from histoaudit.viewer.exports import nuclei_file
from histoaudit.viewer.finished_run import FinishedRun, RunSlide
from histoaudit.viewer.layers import Layers

Document = dict[str, Any]
SHOWN_DECIMALS = 4


def run_document(run: FinishedRun) -> Document:
    result = run.result
    notices = ["Synthetic data: no real patient."] if result.synthetic else []
    if result.planted:
        notices.append(
            f"Positive control: the labels are shuffled, and {result.planted} is planted in the tiles, not the slides."
        )
    return {
        "notices": notices,
        "colours": SCORE_RGB,
        "attention_colours": ATTENTION_RGB,
        "audits": [_audit(*each) for each in zip(result.audits, result.predictors, run.atlas.audits, strict=True)],
        "slides": run.slides[["slide", "patient", "cohort"]].to_dict("records"),
        "excluded": len(result.excluded_slides),
    }


def _audit(audit: Audit, predictor: Predictor, places: AuditPlaces) -> Document:
    return {
        **audit.model_dump(include={"task", "model", "positive", "negative", "verdict", "reason", "patients"}),
        "word": VERDICTS[audit.verdict],
        "meaning": in_plain_words(audit),
        **predictor.model_dump(include={"within", "saliency", "trained_here"}),
        "normalised": predictor.tiles is not None and predictor.tiles.stain != "none",
        "of_bags": predictor.scores_bags,
        "tiling": places.tiling,
        "threshold": audit.threshold or 0.0,
        "auroc": str(audit.auroc or ""),
        "checks": [
            {"question": QUESTIONS[check.kind], **check.model_dump(include={"subject", "outcome", "detail"})}
            for check in audit.checks
        ],
    }


def summaries_document(run: FinishedRun, audit_number: int) -> list[Document]:
    """For each slide, over the tiles that the audit scored. Where it scored none, `untested` says why."""
    task = run.result.audits[audit_number].task
    in_task = set(run.study.for_task(run.study.spec.tasks[task]).slides["slide"])
    always_seen = set.intersection(*(set(fold.seen) for fold in run.atlas.audits[audit_number].folds))
    tiles = run.scores(audit_number)
    label = tiles["label"].astype(float)
    slides = (
        tiles.assign(label=label, wrong=(tiles["score"] >= (run.result.audits[audit_number].threshold or 0)) != label)
        .groupby("slide")
        .agg(positive_share=("label", "mean"), wrong_share=("wrong", "mean"))
    )
    pooled = slide_scores(tiles.assign(patient=""), how=run.result.predictors[audit_number].aggregate)
    slides = slides.join(pooled.set_index("slide")["score"])
    by_name = slides.to_dict("index")

    def summary(slide: str, patient: str) -> Document:
        if slide in by_name:
            return {str(name): value for name, value in by_name[slide].items()}
        if slide not in in_task:
            return {"untested": "left out by the task's filters"}
        return {"untested": "seen in training" if patient in always_seen else "not tested in this task"}

    return [summary(*row) for row in run.slides[["slide", "patient"]].to_numpy()]


def slide_document(slide: RunSlide) -> Document:
    facts, drawn = slide.tiling.summary, slide.annotated.outlines
    rejected = slide.grid[~slide.grid["status"].isin([KEPT, "background"])]
    return {
        **{name: facts[name] for name in ("width_px", "height_px", "slide_mpp", "side_level0_px", "columns", "rows")},
        "piece_px": PIECE_PX,
        "tiles": slide.tiles[["x", "y"]].to_numpy().tolist(),
        "rejected": [[x, y, STATUSES[status]] for x, y, status in rejected[["x", "y", "status"]].to_numpy().tolist()],
        "outlines": [{"name": name, "rings": _rings(area)} for name, area in (drawn.areas if drawn else {}).items()],
        "regions": _regions(slide),
    }


def _regions(slide: RunSlide) -> list[Document]:
    if (regions := slide.annotated.regions) is None:
        return []
    own = [name for name in regions.columns if name.startswith(USERS_COLUMN)]
    own = [name for name in own if name not in map(users_column, REGION_COLUMNS)]
    return [
        {
            "box": [row[name] for name in REGION_COLUMNS[1:]],
            "values": {name.removeprefix(USERS_COLUMN): row[name] for name in own if row[name]},
        }
        for row in regions.to_dict("records")
    ]


def layers_document(layers: Layers) -> Document:
    source, corners, task = layers.source, layers.slide.tiles[["x", "y"]].to_numpy(), layers.task
    side = layers.slide.tiling.summary["side_level0_px"]
    named_by = task.region_truth or (task.label.column if task.label.source == "regions" else None)
    return {
        "scores": _or_none(layers.audited_scores),
        "labels": layers.labels.tolist(),
        "batches": [batch.tolist() for batch in layers.batches],
        "models": len(layers.scorers.folds),
        "saw_patient": layers.scorers.saw_patient,
        "no_model": layers.why_no_model,
        "no_saliency": layers.why_no_saliency,
        "attention": _shares_of_highest(layers.attention),
        "region_column": users_column(named_by or "").removeprefix(USERS_COLUMN),
        "heatmap_file": layers.heatmap_file,
        "nuclei": {
            **source.model_dump(include={"subject", "origin", "notice"}),
            "absent": layers.why_no_nuclei,
            "file": nuclei_file(layers),
            "types": [{"name": name, "colour": type_colour(n)} for n, name in enumerate(["untyped", *source.types])],
            "blocks": [
                [*corners[block].min(axis=0).tolist(), *(np.ptp(corners[block], axis=0) + side).tolist()]
                for block in layers.blocks
            ],
        },
    }


def batch_document(layers: Layers, batch: int) -> list[float | None]:
    return _or_none(layers.score(batch))


def nuclei_document(layers: Layers, block: int) -> list[Document]:
    found = layers.nuclei(block)
    return [
        {"type": number, "rings": [ring for area in found.areas[found.types == number] for ring in _rings(area)]}
        for number in np.unique(found.types).tolist()
    ]


def saliency_document(layers: Layers, tile: int, positive: bool) -> Document:
    saliency = layers.saliency(tile, positive)
    exhibit = TileExhibit(layers.slide.image(tile), saliency, None, positive, positive, 0.0)
    return {"tile": exhibit.plain(), "saliency": exhibit.with_saliency(), "flat": not decode(saliency).any()}


def _or_none(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _shares_of_highest(values: np.ndarray) -> list[float | None] | None:
    if np.isnan(values).all():
        return None
    return _or_none((values / np.nanmax(values)).round(SHOWN_DECIMALS))


def _rings(area: BaseGeometry) -> list[list[float]]:
    """Each as x, y, x, y and so on."""
    return [
        shapely.get_coordinates(ring).round(1).ravel().tolist() for ring in shapely.get_rings(shapely.get_parts(area))
    ]
