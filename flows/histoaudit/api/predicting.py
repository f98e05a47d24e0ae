"""Scores new slides with a registered model, with no server."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from histoaudit.api.batches import PathLike, each_file, require_distinct_stems
from histoaudit.api.registry import open_registry
from histoaudit.core.errors import InputError
from histoaudit.core.files import atomic_write, make_output_folder, require_file, write_atomically
from histoaudit.core.permits import FILE_ENDINGS, PREDICTION_FILE
from histoaudit.core.places import Address, stem_of
from histoaudit.core.predictions import Prediction, ScoredSlide
from histoaudit.core.progress import Monitor, OnProgress
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.settings import load_settings
from histoaudit.core.store import encode_json
from histoaudit.study.spreadsheets import to_csv

TABLE_FILE = "predictions.csv"


@dataclass(frozen=True)
class PredictedFile:
    slide: Address
    prediction: Prediction


def predict(
    slides: Sequence[PathLike],
    out: PathLike,
    *,
    model: str,
    slide_mpp: float | None = None,
    annotations: Sequence[PathLike] = (),
    all_tissue: bool = False,
    monitor: Monitor | None = None,
) -> list[PredictedFile]:
    """Write each slide's scores and heatmap to the folder `out`, and a row for it in predictions.csv.

    If some slides cannot be used, the others are written and then an InputError names each of them.
    """
    registry, paths, folder = open_registry(), list(slides), Path(out)
    registered = registry.get(model)
    require_distinct_stems(paths, ".parquet")
    outlines = _outlines_by_stem(registered, paths, annotations, all_tissue)
    make_output_folder(folder)
    from histoaudit.api.slide_scoring import SlideScorer

    done: list[PredictedFile] = []

    def score(path: Address, on_progress: OnProgress) -> None:
        scored = scorer.score(path, slide_mpp, outlines.get(stem_of(path)), on_progress)
        _write(scored, folder / stem_of(path))
        done.append(PredictedFile(path, scored.prediction))

    with SlideScorer(registry.store, registered, load_settings()) as scorer:
        try:
            each_file(paths, score, folder, "Scoring slides", monitor)
        finally:
            write_predictions(done, folder)
    return done


def write_predictions(done: Sequence[PredictedFile], folder: Path) -> None:
    if done:
        rows = pd.DataFrame([{"slide": str(each.slide), **each.prediction.model_dump()} for each in done])
        write_atomically(folder / TABLE_FILE, to_csv(rows))


def _outlines_by_stem(
    model: RegisteredModel, paths: list[Address], annotations: Sequence[PathLike], all_tissue: bool
) -> dict[str, Path]:
    within, files = model.predictor.within, [Path(each) for each in annotations]
    if files and (all_tissue or not within):
        raise InputError(
            f"'{model.name}' is to score all tissue, so it needs no annotation. Leave it out.", "invalid_value"
        )
    if not within or all_tissue:
        return {}
    if len(files) != len(paths):
        raise InputError(
            f"'{model.name}' was audited only inside outlines of {within}. Give one --annotation for each slide, in "
            "the same order, or score --all-tissue, which its verdict does not cover.",
            "needs_outlines",
        )
    for file in files:
        require_file(file)
    return {stem_of(path): file for path, file in zip(paths, files, strict=True)}


def _write(scored: ScoredSlide, stem: Path) -> None:
    from histoaudit.api.scored_slides import regional_files

    for name, parts in (regional_files(scored) | {PREDICTION_FILE: [encode_json(scored.prediction, indent=2)]}).items():
        with atomic_write(stem.with_name(f"{stem.name}.{FILE_ENDINGS[name]}")) as file:
            file.writelines(parts)
