"""What a TorchServe worker runs: the same preprocessing and networks as in-process scoring."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.settings import load_settings
from histoaudit.core.store import Store
from histoaudit.imaging.arrays import Floats
from histoaudit.inference.scoring import median_logits
from histoaudit.inference.torchserve.contract import (
    CONTENTS_FILE,
    STORE_FOLDER,
    TENSORS_INPUT,
    Contents,
    Reply,
    served_name,
)
from histoaudit.models.checkpoints import read_model
from histoaudit.models.device import on_device
from histoaudit.models.stored_heads import StoredEncoder


def handle(requests: list[Mapping[str, bytes]] | None, context: Any) -> list[str]:
    """TorchServe calls this once with no requests, to load the archive, and then with each batch."""
    worker = _worker(context.system_properties["model_dir"], context.system_properties["gpu_id"])
    return [worker.answer(request).model_dump_json() for request in requests or ()]


def name_of(store: Store, contents: Contents) -> str:
    if contents.encoder:
        return served_name([StoredEncoder.read(store, contents.encoder).identity])
    return served_name([read_model(store, key).identity for key in contents.models])


class _Worker:
    def __init__(self, folder: str, gpu: int | None) -> None:
        self._contents = Contents.model_validate_json(Path(folder, CONTENTS_FILE).read_bytes())
        self._store = Store(FolderBlobs(Path(folder, STORE_FOLDER)), self._contents.tenant)
        self._name = name_of(self._store, self._contents)
        self._on_device = functools.partial(on_device, "cpu" if gpu is None else f"cuda:{gpu}", load_settings().threads)
        self._network: Callable[..., Floats] | None = None

    def answer(self, request: Mapping[str, bytes]) -> Reply:
        """Errors travel in the reply, since TorchServe would keep neither their reason nor their message."""
        try:
            if TENSORS_INPUT not in request:
                raise InputError("Only histoaudit calls this model. Use 'histoaudit predict' or the gateway.")
            tensors = safetensors.numpy.load(bytes(request[TENSORS_INPUT]))
            outputs = self._on_device(lambda device: self._loaded(device)(tensors["pixels"], tensors.get("silenced")))
            return Reply(served_name=self._name, outputs=outputs.tolist())
        except HistoauditError as error:
            return Reply(served_name=self._name, error=str(error), reason=error.reason)

    def _loaded(self, device: torch.device) -> Callable[..., Floats]:
        """On the first request: a worker that failed while starting could tell no caller why."""
        store, contents = self._store, self._contents
        if self._network is None and contents.encoder:
            encoder = StoredEncoder.read(store, contents.encoder).on(device)
            self._network = lambda pixels, _: encoder(pixels)
        elif self._network is None:
            scorers = [read_model(store, key, [contents.code_sha256]).scorer(device) for key in contents.models]
            self._network = lambda pixels, silenced: median_logits(scorers, pixels, silenced).cpu().numpy()
        return self._network


_worker = functools.cache(_Worker)
