"""Puts each model's starting weights in the store, so that the training service needs no network."""

from pathlib import Path

from histoaudit.core.files import file_sha256
from histoaudit.core.recipes import RANDOM_WEIGHTS
from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import Store
from histoaudit.study.cohort import locate
from histoaudit.study.spec import IMAGENET, ModelSpec

INITIAL_WEIGHTS = Stage("initial_weights", version=1)
MAX_WEIGHTS_BYTES = 2 << 30


def stage_weights(store: Store, model: ModelSpec, study_path: Path) -> str:
    if model.weights == RANDOM_WEIGHTS:
        return RANDOM_WEIGHTS
    path = None if model.weights == IMAGENET else locate(model.weights, study_path)

    def compute() -> Product:
        from histoaudit.models.pretrained import starting_weights

        return Product({"weights": store.put(starting_weights(model.name, path), "safetensors")})

    inputs = {"source": file_sha256(path, MAX_WEIGHTS_BYTES) if path else "imagenet-v1"}
    return INITIAL_WEIGHTS.run_once(store, inputs, {"architecture": model.name}, compute).manifest.objects["weights"]
