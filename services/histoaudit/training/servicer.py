"""TrainingService."""

import functools
from collections.abc import Iterator

import grpc
import safetensors.torch
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.messages import from_field
from histoaudit.core.model_card import ModelCard
from histoaudit.core.progress import OnProgress
from histoaudit.core.recipes import RANDOM_WEIGHTS, TrainingRecipe
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tile_lists import TileList
from histoaudit.models.checkpoints import put_weights
from histoaudit.models.device import find_device
from histoaudit.models.networks import ARCHITECTURES, IMAGENET_MEAN, IMAGENET_STD, Weights
from histoaudit.training.fit import LabelledTiles, Schedule, fit
from histoaudit.training.head_servicer import HeadServicer
from histoaudit.training.state import Checkpoints
from histoaudit.v1 import training_pb2 as pb
from histoaudit.v1 import training_pb2_grpc as rpc

TRAINING = Stage("training", version=2)


class TrainingServicer(HeadServicer, rpc.TrainingServiceServicer):
    most_running = 1  # a fold that waits here for the device could start at another replica

    def register(self, server: grpc.Server) -> None:
        rpc.add_TrainingServiceServicer_to_server(self, server)

    def check_ready(self) -> None:
        super().check_ready()
        find_device(self.settings.device)

    def TrainModel(
        self, request: pb.TrainModelRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.TrainModelResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            if request.architecture not in ARCHITECTURES:
                raise InputError(
                    f"architecture must be one of {', '.join(ARCHITECTURES)}.", "invalid_value", "architecture"
                )
            recipe = from_field(request, "recipe", TrainingRecipe)
            inputs = {
                name: getattr(request, name) for name in ("initial_weights", "training_tiles", "validation_tiles")
            }
            parameters = {"architecture": request.architecture, "recipe": recipe.model_dump(), "seed": request.seed}
            train = functools.partial(self._train, store, request, recipe, on_progress)
            return self._train_once(store, TRAINING, inputs, parameters, train)

        return self.answer(context, request.tenant, pb.TrainModelResponse, work)

    def _train(
        self,
        store: Store,
        request: pb.TrainModelRequest,
        recipe: TrainingRecipe,
        on_progress: OnProgress,
        device: torch.device,
        checkpoints: Checkpoints,
    ) -> Product:
        training = TileList.read(store, request.training_tiles, needs=["label"])
        validation = TileList.read(
            store, request.validation_tiles, needs=["label"] + ["slide"] * (recipe.select == "slide_auroc")
        )
        validation.require_recipe(training.recipe)
        fitted = fit(
            request.architecture,
            _initial_weights(store, request.initial_weights),
            _labelled(training),
            _labelled(validation),
            Schedule(**recipe.model_dump()),
            request.seed,
            device,
            self.settings.threads,
            on_progress,
            checkpoints,
        )
        card = ModelCard.model_validate(
            {
                "architecture": request.architecture,
                "tiles": training.recipe,
                "mean": IMAGENET_MEAN,
                "std": IMAGENET_STD,
                "initial_weights": request.initial_weights,
                "training": recipe,
                "seed": request.seed,
                "training_tiles": len(training),
                "validation_tiles": len(validation),
                "validations": fitted.validations,
                "selected_step": fitted.selected.step,
                "device": device.type,
            }
        )
        return Product({"weights": put_weights(store, fitted.weights), "card": store.put_json(card)})


def _initial_weights(store: Store, key: str) -> Weights | None:
    if key == RANDOM_WEIGHTS:
        return None
    if not key.endswith(".safetensors"):
        raise InputError(
            f"initial_weights must be a safetensors key or '{RANDOM_WEIGHTS}'.", "wrong_kind", "initial_weights"
        )
    return safetensors.torch.load(store.get(key))


def _labelled(tiles: TileList) -> LabelledTiles:
    slides = tiles.table["slide"].to_numpy() if "slide" in tiles.table else None
    return LabelledTiles(tiles.images(), tiles.table["label"].to_numpy(bool), tiles.recipe.size_px, slides)
