"""AttributionService."""

from collections.abc import Generator, Iterator
from contextlib import closing

import grpc
import numpy as np
import torch
from numpy.typing import NDArray

from histoaudit.attribution.any_network import explainer_for
from histoaudit.attribution.explaining import Explainer, explaining_pass
from histoaudit.attribution.guided_gradcam import GuidedGradCam
from histoaudit.core.errors import InputError
from histoaudit.core.progress import OnProgress
from histoaudit.core.servicer import Servicer
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tile_lists import TileList
from histoaudit.imaging.codec import decode, encode
from histoaudit.models.checkpoints import GivenModel, TrainedModel, read_model
from histoaudit.models.cores import on_each_core
from histoaudit.models.device import find_device, on_device
from histoaudit.models.feeding import decoded_on_host
from histoaudit.models.given_scorer import GivenScorer
from histoaudit.models.networks import Scorer, new_network
from histoaudit.v1 import attribution_pb2 as pb
from histoaudit.v1 import attribution_pb2_grpc as rpc

ATTRIBUTION = Stage("attribution", version=3)
POSITIVE_BY_CLASS = {
    pb.EXPLAINED_CLASS_UNSPECIFIED: None,
    pb.EXPLAINED_CLASS_POSITIVE: True,
    pb.EXPLAINED_CLASS_NEGATIVE: False,
}


class AttributionServicer(Servicer, rpc.AttributionServiceServicer):
    def register(self, server: grpc.Server) -> None:
        rpc.add_AttributionServiceServicer_to_server(self, server)

    def check_ready(self) -> None:
        super().check_ready()
        find_device(self.settings.device)

    def ExplainTiles(
        self, request: pb.ExplainTilesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ExplainTilesResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            if request.explained_class not in POSITIVE_BY_CLASS:
                raise InputError("explained_class is not an ExplainedClass.", "invalid_value", "explained_class")
            model = read_model(store, request.model, self.settings.trusted_code)
            positive = POSITIVE_BY_CLASS[request.explained_class]
            seed = request.random_weights_seed if request.HasField("random_weights_seed") else None
            # Random weights owe nothing to the fold, so all folds and tasks share their maps.
            shared = seed is not None and isinstance(model, TrainedModel) and model.card.architecture

            def explain(device: torch.device) -> Product:
                tiles = TileList.read(store, request.tiles)
                model.require_tiles(tiles.recipe)
                return self._explain(_explainer(model, seed, device), tiles, positive, device, on_progress)

            return ATTRIBUTION.run_once(
                store,
                {"tiles": request.tiles, "model": shared or model.identity},
                {"positive": positive, "random_from": seed},
                lambda: on_device(self.settings.device, self.settings.threads, explain),
            )

        return self.answer(context, request.tenant, pb.ExplainTilesResponse, work)

    def _explain(
        self,
        explainer: Explainer,
        tiles: TileList,
        positive: bool | None,
        device: torch.device,
        on_progress: OnProgress,
    ) -> Product:
        explained: list[bool] = []

        def maps() -> Generator[NDArray[np.uint8]]:
            load = decoded_on_host(tiles.images(), decode, device)
            chosen = explaining_pass(explainer, load, len(tiles), tiles.recipe.size_px, positive, device)
            on_progress(0, len(tiles))
            for saliency, classes in chosen.over(range(len(tiles))):
                explained.extend(classes.tolist())
                on_progress(len(explained), len(tiles))
                yield from saliency

        with closing(maps()) as found, closing(on_each_core(lambda each: [encode(each, "png")], found)) as images:
            packs, index = tiles.put_derived(["saliency"], images)
        return tiles.indexed(packs, index.assign(explains_positive=explained))


def _explainer(model: TrainedModel | GivenModel, random_seed: int | None, device: torch.device) -> Explainer:
    if isinstance(model, TrainedModel):
        generator = torch.Generator().manual_seed(random_seed or 0)
        return GuidedGradCam(
            model.scorer(device)
            if random_seed is None
            else Scorer(new_network(model.card.architecture, None, generator), device)
        )
    if random_seed is not None or not isinstance(scorer := model.scorer(device), GivenScorer):
        raise InputError(
            "A closed product has no saliency, and only a network trained here has random weights.", "invalid_value"
        )
    return explainer_for(scorer)
