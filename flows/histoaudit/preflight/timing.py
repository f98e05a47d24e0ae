"""Times each of a study's networks on this machine."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.flows.plan import StagedModel
from histoaudit.study.model_specs import BagSpec, ModelSpec, NetworkSpec
from histoaudit.study.spec import StudySpec
from histoaudit.study.text import counted


@dataclass(frozen=True)
class Speed:
    device: str
    seconds_per_tile: Mapping[str, float]  # by model; a closed product has none


def time_networks(spec: StudySpec, store: Store, staged: Mapping[str, StagedModel], settings: Settings) -> Speed | None:
    try:
        import torch

        from histoaudit.models.checkpoints import read_model
        from histoaudit.models.device import on_device
        from histoaudit.models.feeding import uploaded
        from histoaudit.models.given_scorer import probe_tiles
        from histoaudit.models.networks import Scorer, TileScorer, new_network
        from histoaudit.models.passes import Pass, batch_size, is_accelerator
        from histoaudit.models.stored_heads import StoredEncoder
    except ModuleNotFoundError:
        return None

    def time_model(model: ModelSpec, device: torch.device) -> float | None:
        found, side = staged.get(model.name), model.tiles(spec.tiles).size_px
        if isinstance(model, BagSpec):
            encoder = found and found.features and found.features.encoder
            return timed(StoredEncoder.read(store, encoder).on(device), False, side, device) if encoder else None
        scorer: TileScorer
        if isinstance(model, NetworkSpec):
            scorer = Scorer(new_network(model.name, None, torch.Generator()), device)
        elif model.closed or not found:
            return None
        else:
            scorer = read_model(store, next(iter(found.manifests.values())), [found.code_sha256]).scorer(device)
        return timed(lambda pixels: scorer.score(pixels).cpu(), scorer.is_thread_safe, side, device)

    def timed(score: Callable[[torch.Tensor], object], is_thread_safe: bool, side: int, device: torch.device) -> float:
        size = batch_size(side, device, is_thread_safe)
        batch, run = uploaded([probe_tiles(side)[0]] * size, device), torch.inference_mode()(score)
        scoring = Pass(
            "timed", lambda rows: batch[: len(rows)], lambda images, _: run(images), device, size, 1, is_thread_safe
        )
        rows = range(size * (settings.threads if is_thread_safe and not is_accelerator(device) else 1))
        return min(timeit.repeat(lambda: list(scoring.over(rows)), number=1, repeat=3)) / len(rows)

    def measure(device: torch.device) -> Speed:
        name = "the GPU" if is_accelerator(device) else counted(settings.threads, "core")
        return Speed(name, {model.name: seconds for model in spec.models if (seconds := time_model(model, device))})

    return on_device(settings.device, settings.threads, measure)
