"""The networks that see pixels: in this process, or in TorchServe where HISTOAUDIT_TORCHSERVE is set."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from histoaudit.core.encoder_card import EncoderCard
from histoaudit.core.settings import Settings
from histoaudit.imaging.arrays import RGB, Floats, Mask
from histoaudit.inference.bag_scoring import TileEncoder
from histoaudit.inference.scoring import Ensemble
from histoaudit.inference.torchserve.client import TorchServe
from histoaudit.inference.torchserve.contract import served_name
from histoaudit.models.checkpoints import GivenModel, TrainedModel
from histoaudit.models.stored_heads import StoredEncoder

torchserve_in = functools.cache(TorchServe)


def tile_ensemble(
    models: Sequence[TrainedModel | GivenModel], size_px: int, settings: Settings, device: torch.device
) -> Ensemble:
    if settings.torchserve is None:
        return Ensemble([model.scorer(device) for model in models], size_px, settings.threads)
    name = served_name([model.identity for model in models])
    return _ServedEnsemble(torchserve_in(settings.torchserve), name, size_px, settings.threads)


def tile_encoder(stored: StoredEncoder, settings: Settings, device: torch.device) -> TileEncoder:
    if settings.torchserve is None:
        return stored.on(device)
    return _ServedEncoder(torchserve_in(settings.torchserve), served_name([stored.identity]), stored.card)


class _ServedEnsemble(Ensemble):
    def __init__(self, server: TorchServe, name: str, size_px: int, threads: int) -> None:
        super().__init__([], size_px, threads)
        self._server, self._name = server, name

    def _score(self, pixels: RGB, silenced: Mask | None = None) -> Floats:
        return self._server.outputs(
            self._name, {"pixels": pixels} | ({} if silenced is None else {"silenced": silenced})
        )


@dataclass
class _ServedEncoder:
    server: TorchServe
    name: str
    card: EncoderCard
    device = torch.device("cpu")

    def __call__(self, tiles: RGB) -> Floats:
        return self.server.outputs(self.name, {"pixels": tiles})
