"""Puts what each model needs in the store, so that the services need neither the user's files nor a network."""

from pathlib import Path

from histoaudit.api.pasts import starting_past
from histoaudit.core.files import MAX_WEIGHTS_BYTES, file_sha256
from histoaudit.core.recipes import RANDOM_WEIGHTS
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import Store
from histoaudit.flows.plan import StagedModel
from histoaudit.study.cohort import locate
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import IMAGENET, BagSpec, GivenSpec, ModelSpec, NetworkSpec

INITIAL_WEIGHTS = Stage("initial_weights", version=1)


def stage_model(
    store: Store, study: Study, model: ModelSpec, settings: Settings, keep_files: bool = True
) -> StagedModel:
    if isinstance(model, GivenSpec):
        from histoaudit.api.given_models import stage_given

        return stage_given(store, study, model, settings)
    if isinstance(model, BagSpec):
        from histoaudit.api.bag_models import stage_bag_model

        return stage_bag_model(store, study, model, settings, keep_files)
    past = starting_past(model.trained_on, model.weights not in (IMAGENET, RANDOM_WEIGHTS), study)
    return StagedModel(initial_weights=stage_weights(store, model, study.path), past=past)


def stage_weights(store: Store, model: NetworkSpec, study_path: Path) -> str:
    if model.weights == RANDOM_WEIGHTS:
        return RANDOM_WEIGHTS
    path = None if model.weights == IMAGENET else locate(model.weights, study_path)

    def compute() -> Product:
        from histoaudit.models.pretrained import starting_weights

        return Product({"weights": store.put(starting_weights(model.name, path), "safetensors")})

    inputs = {"source": file_sha256(path, MAX_WEIGHTS_BYTES) if path else "imagenet-v1"}
    return INITIAL_WEIGHTS.run_once(store, inputs, {"architecture": model.name}, compute).manifest.objects["weights"]
