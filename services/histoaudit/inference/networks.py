"""The networks that see pixels: in this process, or in TorchServe where HISTOAUDIT_TORCHSERVE is set."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.encoder_card import EncoderCard
from histoaudit.core.settings import Settings
from histoaudit.imaging.arrays import RGB, Floats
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
        return Ensemble([model.scorer(device) for model in models], size_px)
    name = served_name([model.identity for model in models])
    return _ServedEnsemble(torchserve_in(settings.torchserve), name, size_px)


def tile_encoder(stored: StoredEncoder, settings: Settings, device: torch.device) -> TileEncoder:
    if settings.torchserve is None:
        return stored.on(device)
    return _ServedEncoder(torchserve_in(settings.torchserve), served_name([stored.identity]), stored.card)


class _ServedEnsemble(Ensemble):
    def __init__(self, server: TorchServe, name: str, size_px: int) -> None:
        super().__init__([], size_px)
        self._server, self._name = server, name

    def _score(self, pixels: Tensor, silenced: Tensor | None = None) -> Tensor:
        tensors = {"pixels": pixels.numpy()} | ({} if silenced is None else {"silenced": silenced.numpy()})
        return torch.from_numpy(self._server.outputs(self._name, tensors))


@dataclass
class _ServedEncoder:
    server: TorchServe
    name: str
    card: EncoderCard
    device = torch.device("cpu")

    def __call__(self, tiles: RGB | Tensor) -> Floats:
        return self.server.outputs(self.name, {"pixels": np.asarray(tiles)})
