"""TrainingService's call for heads."""

from collections.abc import Callable, Iterator
from typing import Any, get_args

import grpc
import numpy as np
import torch

from histoaudit.core.bags import BagList
from histoaudit.core.encoder_card import HEAD_STAGE, MAX_TRAINING_VALUES, HeadCard, HeadKind, HeadRecipe
from histoaudit.core.errors import InputError
from histoaudit.core.messages import from_field
from histoaudit.core.progress import OnProgress
from histoaudit.core.servicer import Servicer
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.models.checkpoints import put_weights
from histoaudit.models.device import on_device
from histoaudit.training.checkpoints import checkpoints_until_done
from histoaudit.training.fit_head import LabelledBags, fit_head
from histoaudit.training.state import Checkpoints
from histoaudit.v1 import training_pb2 as pb

HEAD_TRAINING = Stage(HEAD_STAGE, version=2)


class HeadServicer(Servicer):
    def TrainHead(self, request: pb.TrainHeadRequest, context: grpc.ServicerContext) -> Iterator[pb.TrainHeadResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            if request.kind not in get_args(HeadKind):
                raise InputError(f"kind must be one of {', '.join(get_args(HeadKind))}.", "invalid_value", "kind")
            recipe = from_field(request, "recipe", HeadRecipe)
            inputs = {name: getattr(request, name) for name in ("training_bags", "validation_bags")}
            parameters: dict[str, Any] = {"kind": request.kind, "training": recipe.model_dump(), "seed": request.seed}

            def train(device: torch.device, checkpoints: Checkpoints) -> Product:
                training, validation = (_in_memory(BagList.read(store, key, ["label"])) for key in inputs.values())
                fitted = fit_head(
                    request.kind, training, validation, recipe, request.seed, device, on_progress, checkpoints
                )
                card = HeadCard(
                    **parameters,
                    training_tiles=len(training.features),
                    validations=fitted.validations,
                    selected=fitted.selected,
                    device=device.type,
                )
                return Product({"weights": put_weights(store, fitted.weights), "card": store.put_json(card)})

            return self._train_once(store, HEAD_TRAINING, inputs, parameters, train)

        return self.answer(context, request.tenant, pb.TrainHeadResponse, work)

    def _train_once(
        self,
        store: Store,
        stage: Stage,
        inputs: dict[str, str],
        parameters: dict[str, Any],
        train: Callable[[torch.device, Checkpoints], Product],
    ) -> Outcome:
        settings = self.settings
        with checkpoints_until_done(store, stage.digest(inputs, parameters), settings.checkpoint_s) as checkpoints:

            def compute() -> Product:
                return on_device(settings.device, settings.threads, lambda device: train(device, checkpoints))

            return stage.run_once(store, inputs, parameters, compute)


def _in_memory(bags: BagList) -> LabelledBags:
    features, sizes, labels, filled = None, [], [], 0
    for slide in bags.by_slide():
        if features is None:
            if len(bags.table) * slide.features.shape[1] > MAX_TRAINING_VALUES:
                raise InputError(f"The bags hold over {MAX_TRAINING_VALUES:,} values. List fewer tiles.", "too_large")
            features = torch.empty(len(bags.table), slide.features.shape[1])
        features[filled : (filled := filled + len(slide.rows))] = torch.from_numpy(slide.features)
        sizes.append(slide.sizes)
        labels.append(bags.table["label"].to_numpy(bool)[slide.rows[slide.starts]])
    assert features is not None  # a bag list is never empty
    return LabelledBags(features, np.concatenate(sizes), np.concatenate(labels))
