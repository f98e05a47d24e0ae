"""InferenceService."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
import pandas as pd
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import type_number
from histoaudit.core.packs import put_pack
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import masking_arms
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import DONORS, TILE_VARIANTS, TileList
from histoaudit.inference.bag_servicer import BagServicer
from histoaudit.inference.edits import filled_in, restained, without_glass_and_ink
from histoaudit.inference.limits import require_control_draws, require_models
from histoaudit.inference.networks import tile_ensemble, torchserve_in
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.checkpoints import read_model
from histoaudit.models.closed import ClosedScorer
from histoaudit.models.device import find_device, on_device
from histoaudit.study.aggregation import patient_scores, slide_scores
from histoaudit.v1 import inference_pb2 as pb
from histoaudit.v1 import inference_pb2_grpc as rpc

SCORING = Stage("scoring", version=2)
REGION_SCORING = Stage("region_scoring", version=2)
MASKED_SCORING = Stage("masked_scoring", version=2)
NUISANCE_SCORING = Stage("nuisance_scoring", version=2)

TilesRequest = pb.ScoreTilesRequest | pb.ScoreRegionsRequest | pb.ScoreMaskedRequest | pb.ScoreWithoutNuisancesRequest


class InferenceServicer(BagServicer, rpc.InferenceServiceServicer):
    def register(self, server: grpc.Server) -> None:
        rpc.add_InferenceServiceServicer_to_server(self, server)

    def check_ready(self) -> None:
        super().check_ready()
        find_device(self.settings.device)
        if self.settings.torchserve:
            torchserve_in(self.settings.torchserve).check_ready()

    def ScoreTiles(
        self, request: pb.ScoreTilesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ScoreTilesResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def compute(ensemble: Ensemble, tiles: TileList) -> Product:
                scores = tiles.table[["patient", "slide", "x", "y"]].assign(
                    score=ensemble.score(tiles.images(), on_progress).astype(float)
                )
                tables = {"tiles": scores, "slides": slide_scores(scores), "patients": patient_scores(scores)}
                return Product({name: put_table(store, table, "scores") for name, table in tables.items()})

            return self._run(store, SCORING, request, ["patient", "slide"], {}, compute)

        return self.answer(context, request.tenant, pb.ScoreTilesResponse, work)

    def ScoreRegions(
        self, request: pb.ScoreRegionsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ScoreRegionsResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def compute(ensemble: Ensemble, tiles: TileList) -> Product:
                table, side = tiles.table, tiles.table["side_level0_px"]
                places = table.assign(row=table["y"] // side, column=table["x"] // side)
                scores = pd.DataFrame(
                    {"score": ensemble.score_regions(tiles.images(), places, on_progress)}, dtype=float
                )
                return Product({"scores": put_table(store, scores, "scores")})

            needs = ["region", "side_level0_px"]
            return self._run(store, REGION_SCORING, request, needs, {}, compute)

        return self.answer(context, request.tenant, pb.ScoreRegionsResponse, work)

    def ScoreMasked(
        self, request: pb.ScoreMaskedRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ScoreMaskedResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            if request.form not in (pb.MASKING_FORM_UNSPECIFIED, pb.MASKING_FORM_PAPER):
                raise InputError("form is not a MaskingForm.", "invalid_value")
            as_paper = request.form == pb.MASKING_FORM_PAPER
            draws = 1 if as_paper else request.control_draws
            require_control_draws(draws)

            def compute(ensemble: Ensemble, tiles: TileList) -> Product:
                number = type_number(request.nucleus_type, tiles.types) if request.nucleus_type else 0
                pixels, own = tiles.images(), tiles.images("types")
                if as_paper:
                    scores = ensemble.score_silenced(pixels, [own, tiles.images("other_types")], number, on_progress)
                    table = pd.DataFrame(scores, columns=list(masking_arms(draws)), dtype=float)
                else:
                    edit = filled_in(pixels, own, number, tiles.recipe.mpp, draws, request.seed)
                    table = ensemble.score_edited(edit, len(tiles), on_progress)
                return Product({"scores": put_table(store, table, "scores")})

            parameters = {
                "control_draws": draws,
                "seed": request.seed,
                "form": request.form,
                "type": request.nucleus_type,
            }
            return self._run(store, MASKED_SCORING, request, [], parameters, compute)

        return self.answer(context, request.tenant, pb.ScoreMaskedResponse, work)

    def ScoreWithoutNuisances(
        self, request: pb.ScoreWithoutNuisancesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ScoreWithoutNuisancesResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def compute(ensemble: Ensemble, tiles: TileList) -> Product:
                images = {name: tiles.images(name) for name in (*TILE_VARIANTS, *DONORS)}
                edit = restained(images, tiles.recipe.stain != "none") + without_glass_and_ink(images)
                return Product(
                    {"scores": put_table(store, ensemble.score_edited(edit, len(tiles), on_progress), "scores")}
                )

            return self._run(store, NUISANCE_SCORING, request, [], {}, compute)

        return self.answer(context, request.tenant, pb.ScoreWithoutNuisancesResponse, work)

    def _run(
        self,
        store: Store,
        stage: Stage,
        request: TilesRequest,
        needs: Sequence[str],
        parameters: dict[str, Any],
        compute: Callable[[Ensemble, TileList], Product],
    ) -> Outcome:
        require_models(request.models)
        models = [read_model(store, key, self.settings.trusted_code) for key in request.models]

        def with_ensemble(device: torch.device) -> Product:
            tiles = TileList.read(store, request.tiles, needs)
            for model in models:
                model.require_tiles(tiles.recipe)
            ensemble = tile_ensemble(models, tiles.recipe.size_px, self._settings_for(request.under_audit), device)
            product = compute(ensemble, tiles)
            waiting = [each for each in ensemble.scorers if isinstance(each, ClosedScorer) and each.unscored]
            return Product({**product.objects, **_put_unscored(store, waiting[0])}) if waiting else product

        inputs = {"tiles": request.tiles, **{f"model_{i}": model.identity for i, model in enumerate(models)}}
        return stage.run_once(
            store, inputs, parameters, lambda: on_device(self.settings.device, self.settings.threads, with_ensemble)
        )


def _put_unscored(store: Store, scorer: ClosedScorer) -> dict[str, str]:
    pack, located = put_pack(store, scorer.unscored_rows(), "image", None)
    return {"unscored": put_table(store, located.assign(name=list(scorer.unscored)), "image_index"), "images": pack}
