"""Segments nuclei, and trains and evaluates segmenters, with no server and no store."""

from __future__ import annotations  # or inspect.signature would need the names that are imported only for typing

import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from histoaudit.api.batches import PathLike, each_file, require_distinct_stems
from histoaudit.api.segmenters import describe, segmenter_weights
from histoaudit.core.errors import InputError
from histoaudit.core.files import MAX_WEIGHTS_BYTES, make_output_folder, require_file, write_atomically
from histoaudit.core.nuclei import LightRecipe, SegmenterCard, type_names
from histoaudit.core.progress import Monitor
from histoaudit.core.recipes import RANDOM_WEIGHTS
from histoaudit.core.schema import validate
from histoaudit.core.settings import load_settings

if TYPE_CHECKING:
    from histoaudit.imaging.nuclei import Example
    from histoaudit.segmentation.evaluation import Evaluation
    from histoaudit.segmentation.examples import ExampleReader
    from histoaudit.segmentation.export import SegmentedFile
    from histoaudit.segmentation.segmenters import Segmenter

MAX_TRAINING_PIXELS = 500_000_000


def segment_nuclei(
    images: Sequence[PathLike],
    out: PathLike,
    *,
    model: PathLike | None = None,
    model_types: Sequence[str] = (),
    slide_mpp: float | None = None,
    monitor: Monitor | None = None,
) -> list[SegmentedFile]:
    """Write `out/<stem>.geojson` and `out/<stem>.png` for each image or slide.

    If some cannot be used, the others are written and then an InputError names each of them.
    """
    from histoaudit.segmentation.export import export_nuclei, require_replaceable

    paths, folder, threads = list(images), Path(out), load_settings().threads
    require_distinct_stems(paths, ".geojson")
    for path in paths:
        require_replaceable(path, folder)
    segmenter, _ = _open(model, model_types)
    make_output_folder(folder)
    with ThreadPoolExecutor(threads) as pool:
        return each_file(
            paths,
            lambda path, on_progress: export_nuclei(path, folder, slide_mpp, segmenter, pool, threads, on_progress),
            folder,
            "Segmenting nuclei",
            monitor,
        )


def evaluate_segmenter(
    tables: Sequence[PathLike],
    *,
    model: PathLike | None = None,
    model_types: Sequence[str] = (),
    types: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
    split: str | None = None,
    slide_mpp: float | None = None,
    monitor: Monitor | None = None,
) -> Evaluation:
    """Dice, AJI, PQ and F1 by type on the tables' images; by default on their 'test' split, if they have splits."""
    from histoaudit.segmentation.evaluation import evaluate
    from histoaudit.segmentation.examples import ExampleReader

    (segmenter, _), threads = _open(model, model_types), load_settings().threads
    reader = ExampleReader(type_names(types), renamed or {}, slide_mpp, wants_types=bool(segmenter.types))
    with ThreadPoolExecutor(threads) as pool:
        examples = _examples(reader, tables, split, "test", "Evaluating", monitor or Monitor())
        evaluation = evaluate(segmenter, examples, reader.types, pool, threads)
    reader.require_names_used()
    return evaluation


def train_segmenter(
    tables: Sequence[PathLike],
    out: PathLike,
    *,
    types: Sequence[str] = (),
    renamed: Mapping[str, str] | None = None,
    teacher: PathLike | None = None,
    teacher_types: Sequence[str] = (),
    split: str | None = None,
    slide_mpp: float | None = None,
    mpp: float | None = None,
    steps: int | None = None,
    seed: int = 0,
    weights: PathLike | None = None,
    monitor: Monitor | None = None,
) -> SegmenterCard:
    """Train the light network, and write it to the file `out`; by default on the tables' 'train' split.

    `teacher` segments the images that come without nuclei. `weights` is ResNet-18's state dict, or 'random'.
    """
    from histoaudit.models.pretrained import starting_weights
    from histoaudit.segmentation.examples import ExampleReader
    from histoaudit.segmentation.training import train_light

    options = {"mpp": mpp, "steps": steps, "seed": seed}
    recipe = validate(LightRecipe, {name: value for name, value in options.items() if value is not None}, "The options")
    path, monitor = Path(out), monitor or Monitor()
    if path.exists():
        raise InputError(f"{path}: exists already. Name a new file, such as nuclei.safetensors.", "bad_output")
    make_output_folder(path.parent)
    if weights and weights != RANDOM_WEIGHTS:
        require_file(Path(weights), MAX_WEIGHTS_BYTES)
    backbone = None if weights == RANDOM_WEIGHTS else starting_weights("resnet18", Path(weights) if weights else None)
    taught_by, notice = _open(teacher, teacher_types) if teacher else (None, "")
    reader = ExampleReader(type_names(types), renamed or {}, slide_mpp, taught_by)
    examples, pixels = [], 0
    for example in _examples(reader, tables, split, "train", "Reading examples", monitor):
        examples.append(example)
        if (pixels := pixels + example.nuclei.instances.size) > MAX_TRAINING_PIXELS:
            raise InputError(f"The examples have over {MAX_TRAINING_PIXELS:,} pixels. Use fewer.", "too_large")
    reader.require_names_used()
    monitor.begin(step := "Training the segmenter", 1)
    data, card = train_light(examples, reader.types, backbone, recipe, notice, load_settings(), monitor.part(step))
    write_atomically(path, data)
    return card


def _open(model: PathLike | None, types: Sequence[str]) -> tuple[Segmenter, str]:
    """The segmenter, and the notice that comes with it."""
    from histoaudit.segmentation.segmenters import open_segmenter

    weights = segmenter_weights(str(model) if model else None, type_names(types))
    return open_segmenter(weights, load_settings()), describe(weights).notice


def _examples(
    reader: ExampleReader, tables: Sequence[PathLike], split: str | None, usual: str, step: str, monitor: Monitor
) -> Iterator[Example]:
    """Every table is checked before any image is read."""
    sources = [reader.read(Path(table), split, usual) for table in tables]
    if not (total := sum(count for count, _ in sources)):
        raise InputError("Name at least one table of images.", "invalid_value")
    if others := reader.rows_of_other_splits:
        logging.getLogger("histoaudit").warning(f"Rows left out, as their split is not '{split or usual}': {others}.")
    monitor.begin(step, total)
    for _, examples in sources:
        for example in examples:
            yield example
            monitor.advance(step, 1)
