"""AttributionService."""

from collections.abc import Iterator

import grpc
import torch

from histoaudit.attribution.guided_gradcam import GuidedGradCam, to_bytes, to_saliency
from histoaudit.core.errors import InputError
from histoaudit.core.progress import OnProgress
from histoaudit.core.servicer import Servicer
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tile_lists import TileList
from histoaudit.imaging.batches import in_order, stream_batches
from histoaudit.imaging.codec import encode
from histoaudit.models.checkpoints import StoredModel
from histoaudit.models.device import on_device
from histoaudit.models.networks import Scorer, as_input, new_network
from histoaudit.v1 import attribution_pb2 as pb
from histoaudit.v1 import attribution_pb2_grpc as rpc

ATTRIBUTION = Stage("attribution", version=1)
POSITIVE_BY_CLASS = {
    pb.EXPLAINED_CLASS_UNSPECIFIED: None,
    pb.EXPLAINED_CLASS_POSITIVE: True,
    pb.EXPLAINED_CLASS_NEGATIVE: False,
}


class AttributionServicer(Servicer, rpc.AttributionServiceServicer):
    def register(self, server: grpc.Server) -> None:
        rpc.add_AttributionServiceServicer_to_server(self, server)

    def ExplainTiles(
        self, request: pb.ExplainTilesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ExplainTilesResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            if request.explained_class not in POSITIVE_BY_CLASS:
                raise InputError("explained_class is not an ExplainedClass.", "invalid_value")
            model = StoredModel.read(store, request.model)
            positive = POSITIVE_BY_CLASS[request.explained_class]
            seed = request.random_weights_seed if request.HasField("random_weights_seed") else None
            # Random weights owe nothing to the fold, so all folds and tasks share their maps.
            weights = model.weights_key if seed is None else f"{model.card.architecture}, random from {seed}"

            def explain(device: torch.device) -> Product:
                tiles = TileList.read(store, request.tiles)
                tiles.require_recipe(model.card.tiles)
                scorer = model.scorer(device) if seed is None else _random_scorer(model, seed, device)
                return self._explain(scorer, tiles, positive, on_progress)

            return ATTRIBUTION.run_once(
                store,
                {"tiles": request.tiles, "model": weights},
                {"positive": positive},
                lambda: on_device(self.settings.device, self.settings.threads, explain),
            )

        return self.answer(context, request.tenant, pb.ExplainTilesResponse, work)

    def _explain(self, scorer: Scorer, tiles: TileList, positive: bool | None, on_progress: OnProgress) -> Product:
        explainer, device = GuidedGradCam(scorer), scorer.device
        explained: list[bool] = []

        def maps() -> Iterator[list[bytes]]:
            rows = in_order(len(tiles), tiles.recipe.size_px, device.type == "cuda")
            for pixels in stream_batches(tiles.images(), rows, self.settings.threads):
                on_progress(len(explained), len(tiles))
                signed, classes = explainer(as_input(pixels, device), positive)
                explained.extend(classes.tolist())
                for saliency in to_bytes(to_saliency(signed)).contiguous().cpu().numpy():
                    yield [encode(saliency, "png")]

        packs, index = tiles.put_derived(["saliency"], maps())
        return tiles.indexed(packs, index.assign(explains_positive=explained), method="guided_gradcam")


def _random_scorer(model: StoredModel, seed: int, device: torch.device) -> Scorer:
    return Scorer(new_network(model.card.architecture, None, torch.Generator().manual_seed(seed)), device)
