"""Estimates a run's time and disk from its tiles, and from the speed of its networks."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from histoaudit.core.preflight import Cost
from histoaudit.core.recipes import TrainingRecipe
from histoaudit.core.results import INTERNAL
from histoaudit.flows.plan import StagedModel
from histoaudit.preflight.timing import Speed
from histoaudit.study.model_specs import BagSpec, GivenSpec, ModelSpec, NetworkSpec
from histoaudit.study.spec import StudySpec, TaskSpec

# Measured on H&E tissue; the seconds are those of one core.
BYTES_PER_PIXEL = {"jpeg": 0.4, "png": 2.3}
TILING_S_PER_MEGAPIXEL, EDITING_S_PER_MEGAPIXEL = 0.03, 0.8
START_S, SLIDE_S = 10, 0.04
WEIGHTS_BYTES = {"resnet18": 45e6, "resnet34": 85e6, "resnet50": 94e6, "shufflenet_v2": 5e6}
# In passes of one tile through a network.
TRAINING_PASSES, SALIENCY_PASSES, OCCLUSION_PASSES, NUISANCE_PASSES = 5.5, 2 * 3.5, 50, 3
ENCODED_NUISANCE_PASSES, FEATURE_BYTES = 5, 4
VALIDATION_SHARE = 0.2


def cost_of(
    spec: StudySpec,
    tiles: Mapping[str, float],
    slides: int,
    units: Mapping[tuple[str, str], pd.DataFrame],
    speed: Speed | None,
    threads: int,
    staged: Mapping[str, StagedModel],
) -> Cost:
    """`tiles` are by model, and `units` by task and model."""
    models = {model.name: model for model in spec.models}
    by_recipe = {model.tiles(spec.tiles): tiles[name] for name, model in models.items() if model.has_pixels}
    megapixels = {recipe: count * recipe.size_px**2 / 1e6 for recipe, count in by_recipe.items()}
    disk_bytes = sum(count * 1e6 * BYTES_PER_PIXEL[each.encoding] for each, count in megapixels.items())
    pixel_s, network_s = sum(megapixels.values()) * TILING_S_PER_MEGAPIXEL + len(by_recipe) * slides * SLIDE_S, 0.0
    seconds_per_tile = speed.seconds_per_tile if speed else {}
    # Models of one encoder and recipe share their features.
    extracted = {
        (each.features.encoder or name, models[name].tiles(spec.tiles)): (name, each.features)
        for name, each in staged.items()
        if each.features
    }
    for name, features in extracted.values():
        disk_bytes += tiles[name] * features.width * FEATURE_BYTES
        network_s += tiles[name] * seconds_per_tile.get(name, 0)
    for (task_name, name), labelled in units.items():
        task, model = spec.tasks[task_name], models[name]
        if not model.has_pixels:
            continue
        assert task.folds is not None
        folds = len(task.folds.columns) if len(task.folds.columns) > 1 else task.folds.count
        passes, edited = _passes(spec, task, labelled, folds if model.is_trained_here else 1, model)
        tile_pixels = model.tiles(spec.tiles).size_px ** 2
        disk_bytes += folds * WEIGHTS_BYTES[name] if isinstance(model, NetworkSpec) else 0
        if isinstance(model, GivenSpec) and model.closed:  # each pass is an image, in the store and in its folder
            disk_bytes += 2 * passes * tile_pixels * BYTES_PER_PIXEL["png"]
        pixel_s += edited * tile_pixels / 1e6 * EDITING_S_PER_MEGAPIXEL
        network_s += passes * seconds_per_tile.get(name, 0)
    seconds = round(START_S + pixel_s / threads + network_s) if speed else None
    count = sum(by_recipe.values()) or max(tiles.values())
    return Cost(tiles=round(count), disk_bytes=round(disk_bytes), seconds=seconds, device=speed.device if speed else "")


def training_passes(recipe: TrainingRecipe, tiles: float) -> float:
    """Of one fold. Every validation scores all of its tiles, so their cost grows with the square of the cohort."""
    trained, validated = (1 - VALIDATION_SHARE) * tiles, VALIDATION_SHARE * tiles
    validations = recipe.epochs + recipe.epochs * trained // (recipe.batch_size * recipe.validate_every_batches)
    return recipe.epochs * trained * TRAINING_PASSES + validations * validated


def _passes(spec: StudySpec, task: TaskSpec, units: pd.DataFrame, folds: int, model: ModelSpec) -> tuple[float, float]:
    """For one network: its passes of a tile, and the tiles that are edited."""
    internal, sampling = units[units["cohort"] == INTERNAL], spec.sampling
    by_slide, by_patient = (internal.groupby([each, "label"])["tiles"].sum() for each in ("slide", "patient"))
    if isinstance(model, BagSpec):
        sampled = (
            by_slide.clip(upper=sampling.bag_tiles)
            if task.has_slide_bags
            else by_patient.clip(upper=sampling.masking_tiles)
        )
        masking = 1 + sampling.control_draws if task.relies_on and not task.has_slide_bags else 0
        return float(sampled.sum() * (ENCODED_NUISANCE_PASSES + masking)), float(sampled.sum())
    not_tested = by_slide.clip(upper=task.training.tiles_per_slide or np.inf).sum() * (1 - 1 / folds)
    training = (
        folds * training_passes(task.training.recipe(model.name), not_tested) if isinstance(model, NetworkSpec) else 0
    )
    scoring = by_slide.sum() + folds * units["tiles"][units["cohort"] != INTERNAL].sum()
    edited, explained = (
        by_patient.clip(upper=most).sum() for most in (sampling.masking_tiles, sampling.saliency_tiles)
    )
    maskings = bool(task.relies_on) * (1 + bool(spec.nuclei.model or spec.nuclei.column) + len(spec.nuclei.mask))
    by_occlusion = isinstance(model, GivenSpec) and not model.layer
    saliency = (
        by_patient.clip(upper=sampling.occlusion_tiles).sum() * OCCLUSION_PASSES
        if by_occlusion
        else explained * SALIENCY_PASSES
    )
    is_closed = isinstance(model, GivenSpec) and model.closed
    evidence = edited * (NUISANCE_PASSES + maskings * (3 + sampling.control_draws)) + (0 if is_closed else saliency)
    return float(training + scoring + evidence), float(edited)
