"""Times each of a study's networks on this machine."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.flows.plan import StagedModel
from histoaudit.imaging.arrays import RGB
from histoaudit.study.model_specs import BagSpec, ModelSpec, NetworkSpec
from histoaudit.study.spec import StudySpec
from histoaudit.study.text import counted

TIMED_PIXELS = 1 << 18


@dataclass(frozen=True)
class Speed:
    device: str
    seconds_per_tile: Mapping[str, float]  # by model; a closed product has none


def time_networks(spec: StudySpec, store: Store, staged: Mapping[str, StagedModel], settings: Settings) -> Speed | None:
    try:
        import torch

        from histoaudit.models.checkpoints import read_model
        from histoaudit.models.cores import on_each_core
        from histoaudit.models.device import on_device
        from histoaudit.models.given_scorer import probe_tiles
        from histoaudit.models.networks import Scorer, TileScorer, new_network
        from histoaudit.models.stored_heads import StoredEncoder
    except ModuleNotFoundError:
        return None

    def scorer_of(model: ModelSpec, device: "torch.device") -> Callable[[RGB], object] | None:
        found = staged.get(model.name)
        if isinstance(model, BagSpec):
            encoder = found and found.features and found.features.encoder
            return StoredEncoder.read(store, encoder).on(device) if encoder else None
        scorer: TileScorer
        if isinstance(model, NetworkSpec):
            scorer = Scorer(new_network(model.name, None, torch.Generator()), device)
        elif model.closed or not found:
            return None
        else:
            scorer = read_model(store, next(iter(found.manifests.values())), [found.code_sha256]).scorer(device)
        if scorer.is_thread_safe and device.type == "cpu":  # as in a run, each core takes its own tiles
            score = torch.inference_mode()(scorer.score)
            return lambda pixels: list(on_each_core(score, np.array_split(pixels, settings.threads)))
        return lambda pixels: scorer.score(pixels).cpu()

    @torch.inference_mode()
    def timed(score: Callable[[RGB], object], side: int, device: "torch.device") -> float:
        count = max(1, TIMED_PIXELS // side**2) * (32 if device.type == "cuda" else settings.threads)
        batch = probe_tiles(side)[:1].repeat(count, axis=0)
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            score(batch)
            seconds.append(time.perf_counter() - started)
        return min(seconds) / len(batch)

    def measure(device: "torch.device") -> Speed:
        name = "the GPU" if device.type == "cuda" else counted(settings.threads, "core")
        scorers = ((model, scorer_of(model, device)) for model in spec.models)
        return Speed(
            name, {model.name: timed(each, model.tiles(spec.tiles).size_px, device) for model, each in scorers if each}
        )

    return on_device(settings.device, settings.threads, measure)
