"""Estimates a run's time and disk from its tiles, and from timing each network on this machine."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.core.preflight import Cost
from histoaudit.core.recipes import Architecture
from histoaudit.core.results import INTERNAL
from histoaudit.core.settings import Settings
from histoaudit.study.spec import StudySpec, TaskSpec

# Measured on H&E tissue; the seconds are those of one core.
BYTES_PER_PIXEL = {"jpeg": 0.4, "png": 2.3}
TILING_S_PER_MEGAPIXEL, EDITING_S_PER_MEGAPIXEL = 0.04, 0.8
START_S, SLIDE_S = 20, 0.1
WEIGHTS_BYTES = {"resnet18": 45e6, "resnet34": 85e6, "resnet50": 94e6, "shufflenet_v2": 5e6}
# In passes of one tile through a network.
TRAINING_PASSES, SALIENCY_PASSES, NUISANCE_PASSES = 4.5, 2 * 2.5, 3
TIMED_PIXELS = 1 << 18


@dataclass(frozen=True)
class Speed:
    device: str
    seconds_per_tile: Mapping[Architecture, float]


def cost_of(
    spec: StudySpec, tiles: float, slides: int, units_by_task: Mapping[str, pd.DataFrame], settings: Settings
) -> Cost:
    megapixels = spec.tiles.size_px**2 / 1e6
    disk_bytes = tiles * megapixels * 1e6 * BYTES_PER_PIXEL[spec.tiles.encoding]
    pixel_s, speed = tiles * megapixels * TILING_S_PER_MEGAPIXEL + slides * SLIDE_S, _time_networks(spec, settings)
    network_s = 0.0
    for name, units in units_by_task.items():
        task = spec.tasks[name]
        assert task.folds is not None
        folds = len(task.folds.columns) if len(task.folds.columns) > 1 else task.folds.count
        for model in spec.models:
            passes, edited = _passes(spec, task, units, folds, task.training.recipe(model.name).epochs)
            disk_bytes += folds * WEIGHTS_BYTES[model.name]
            pixel_s += edited * megapixels * EDITING_S_PER_MEGAPIXEL
            network_s += passes * speed.seconds_per_tile[model.name] if speed else 0
    seconds = round(START_S + pixel_s / settings.threads + network_s) if speed else None
    return Cost(tiles=round(tiles), disk_bytes=round(disk_bytes), seconds=seconds, device=speed.device if speed else "")


def _passes(spec: StudySpec, task: TaskSpec, units: pd.DataFrame, folds: int, epochs: int) -> tuple[float, float]:
    """For one network: its passes of a tile, and the tiles that are edited."""
    internal, sampling = units[units["cohort"] == INTERNAL], spec.sampling
    by_slide, by_patient = (internal.groupby([each, "label"])["tiles"].sum() for each in ("slide", "patient"))
    not_tested = by_slide.clip(upper=task.training.tiles_per_slide or np.inf).sum() * (1 - 1 / folds)
    training = folds * epochs * not_tested * (0.8 * TRAINING_PASSES + 0.2)  # a fifth of them validate
    scoring = by_slide.sum() + folds * units["tiles"][units["cohort"] != INTERNAL].sum()
    edited, explained = (
        by_patient.clip(upper=most).sum() for most in (sampling.masking_tiles, sampling.saliency_tiles)
    )
    maskings = bool(task.relies_on) * (1 + bool(spec.nuclei.model or spec.nuclei.column) + len(spec.nuclei.mask))
    evidence = edited * (NUISANCE_PASSES + maskings * (3 + sampling.control_draws)) + explained * SALIENCY_PASSES
    return float(training + scoring + evidence), float(edited)


def _time_networks(spec: StudySpec, settings: Settings) -> Speed | None:
    try:
        import torch

        from histoaudit.models.device import on_device
        from histoaudit.models.networks import Scorer, as_input, new_network
    except ModuleNotFoundError:
        return None

    def timed(architecture: Architecture, device: "torch.device") -> float:
        scorer, side = Scorer(new_network(architecture, None, torch.Generator()), device), spec.tiles.size_px
        batch = np.zeros(
            (max(1, TIMED_PIXELS * (32 if device.type == "cuda" else 1) // side**2), side, side, 3), np.uint8
        )
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            scorer(as_input(batch, device)).cpu()
            seconds.append(time.perf_counter() - started)
        return min(seconds) / len(batch)

    def measure(device: "torch.device") -> Speed:
        name = "the GPU" if device.type == "cuda" else f"{settings.threads} core{'s' * (settings.threads > 1)}"
        return Speed(name, {model.name: timed(model.name, device) for model in spec.models})

    return on_device(settings.device, settings.threads, measure)
