"""InferenceService's calls for frozen encoders and their heads."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import grpc
import pandas as pd
import torch

from histoaudit.core.bags import FEATURE_COLUMNS, BagList, SlideBags, put_features
from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import type_number
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import COMPARABLE_COLUMN, FEATURE_SHARE_COLUMN, PLAIN, REMOVED_COLUMN, masking_arms
from histoaudit.core.servicer import Servicer
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store, digest_of
from histoaudit.core.tables import put_table
from histoaudit.core.tile_lists import DONORS, TILE_VARIANTS, TileList
from histoaudit.inference import edits
from histoaudit.inference.bag_scoring import BAG_COLUMNS, HeadEnsemble, features_of
from histoaudit.inference.copies import Edit
from histoaudit.inference.limits import require_control_draws, require_models
from histoaudit.inference.networks import tile_encoder
from histoaudit.models.device import on_device
from histoaudit.models.stored_heads import StoredEncoder, read_head
from histoaudit.v1 import inference_pb2 as pb

ENCODING = Stage("encoding", version=1)
SLIDE_FEATURES = Stage("slide_features", version=1)
BAG_SCORING = Stage("bag_scoring", version=1)
REDUCED_BAG_SCORING = Stage("reduced_bag_scoring", version=2)


class BagServicer(Servicer):
    def EncodeTiles(
        self, request: pb.EncodeTilesRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.EncodeTilesResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            encoder, parameters = StoredEncoder.read(store, request.encoder), _edit_parameters(request)

            def compute() -> Product:
                tiles = TileList.read(store, request.tiles)
                by_slide, objects, done = tiles.table.groupby("tile_object", sort=False), {}, 0

                def report(tiles_of_slide: int, _: int) -> None:
                    on_progress(done + tiles_of_slide, len(tiles))

                for pack, part in by_slide:
                    objects[pack] = self._slide_features(replace(tiles, table=part), encoder, request, report)
                    done += len(part)
                located = (tiles.table["tile_object"].map(objects), by_slide.cumcount())
                index = put_table(store, pd.concat(located, axis=1, keys=FEATURE_COLUMNS), "feature_index")
                return Product({"index": index, **{f"features_{i}": key for i, key in enumerate(objects.values())}})

            return ENCODING.run_once(store, {"tiles": request.tiles, "encoder": encoder.identity}, parameters, compute)

        return self.answer(context, request.tenant, pb.EncodeTilesResponse, work)

    def _settings_for(self, under_audit: bool) -> Settings:
        return self.settings.model_copy(update={"torchserve": None}) if under_audit else self.settings

    def _slide_features(
        self, tiles: TileList, encoder: StoredEncoder, request: pb.EncodeTilesRequest, on_progress: OnProgress
    ) -> str:
        """Kept by slide, so that it does not matter which slides come in one call."""
        store, threads = tiles.store, self.settings.threads
        slide = store.slide_of(tiles.table["tile_object"].iloc[0])

        def compute(device: torch.device) -> Product:
            edit = _edit(tiles, request)
            network = tile_encoder(encoder, self._settings_for(request.under_audit), device)
            features = features_of(edit, len(tiles), tiles.recipe.size_px, network, on_progress)
            return Product(
                {"features": put_features(store, dict(zip(edit.names, features.swapaxes(0, 1), strict=True)), slide)}
            )

        rows = [tiles.table.to_dict("list"), tiles.recipe.model_dump(mode="json"), tiles.types]
        inputs = {"tiles": digest_of(rows), "encoder": encoder.identity}
        on_its_device = functools.partial(on_device, self.settings.device, threads, compute)
        outcome = SLIDE_FEATURES.run_once(store, inputs, _edit_parameters(request), on_its_device, slide)
        return outcome.manifest.objects["features"]

    def ScoreBags(self, request: pb.ScoreBagsRequest, context: grpc.ServicerContext) -> Iterator[pb.ScoreBagsResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            def score(heads: HeadEnsemble, slide: SlideBags, table: pd.DataFrame) -> pd.DataFrame:
                return pd.DataFrame(heads.score(slide.features, slide.sizes), slide.rows, list(BAG_COLUMNS), float)

            parameters = {"variant": request.variant or PLAIN}
            return self._by_slide(store, BAG_SCORING, request.heads, request.bags, [], parameters, score, on_progress)

        return self.answer(context, request.tenant, pb.ScoreBagsResponse, work)

    def ScoreReducedBags(
        self, request: pb.ScoreReducedBagsRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.ScoreReducedBagsResponse]:
        def work(store: Store, on_progress: OnProgress) -> Outcome:
            require_control_draws(draws := request.control_draws)

            def score(heads: HeadEnsemble, slide: SlideBags, table: pd.DataFrame) -> pd.DataFrame:
                shares = table[FEATURE_SHARE_COLUMN].to_numpy(float)[slide.rows]
                scores = heads.score_reduced(slide.features, slide.sizes, shares, draws, request.seed)
                return pd.DataFrame(
                    scores, slide.rows, [REMOVED_COLUMN, COMPARABLE_COLUMN, *masking_arms(draws)], float
                )

            parameters, needs = {"variant": PLAIN, "control_draws": draws, "seed": request.seed}, [FEATURE_SHARE_COLUMN]
            return self._by_slide(
                store, REDUCED_BAG_SCORING, request.heads, request.bags, needs, parameters, score, on_progress
            )

        return self.answer(context, request.tenant, pb.ScoreReducedBagsResponse, work)

    def _by_slide(
        self,
        store: Store,
        stage: Stage,
        head_keys: Sequence[str],
        bags_key: str,
        needs: Sequence[str],
        parameters: dict[str, Any],
        score: Callable[[HeadEnsemble, SlideBags, pd.DataFrame], pd.DataFrame],
        on_progress: OnProgress,
    ) -> Outcome:
        require_models(head_keys)
        heads = [read_head(store, key, self.settings.trusted_code) for key in head_keys]

        def compute(device: torch.device) -> Product:
            bags = BagList.read(store, bags_key, needs)
            ensemble, parts, done = HeadEnsemble([head.on(device) for head in heads], device), [], 0
            for slide in bags.by_slide(parameters["variant"]):
                on_progress(done, len(bags.table))
                parts.append(score(ensemble, slide, bags.table))
                done += len(slide.rows)
            return Product({"scores": put_table(store, pd.concat(parts).sort_index(), "scores")})

        inputs = {"bags": bags_key, **{f"head_{i}": head.identity for i, head in enumerate(heads)}}
        return stage.run_once(
            store, inputs, parameters, lambda: on_device(self.settings.device, self.settings.threads, compute)
        )


def _edit_parameters(request: pb.EncodeTilesRequest) -> dict[str, Any]:
    if request.edit not in pb.TileEdit.values():
        raise InputError("edit is not a TileEdit.", "invalid_value")
    if request.edit != pb.TILE_EDIT_MASK:
        return {"edit": request.edit}
    require_control_draws(request.control_draws)
    return {name: getattr(request, name) for name in ("edit", "control_draws", "seed", "nucleus_type")}


def _edit(tiles: TileList, request: pb.EncodeTilesRequest) -> Edit:
    own = tiles.images()
    if request.edit == pb.TILE_EDIT_STAIN:
        return edits.restained({name: tiles.images(name) for name in ("tile", *DONORS)}, tiles.recipe.stain != "none")
    if request.edit == pb.TILE_EDIT_GLASS_AND_INK:
        return edits.without_glass_and_ink({name: tiles.images(name) for name in TILE_VARIANTS})
    if request.edit == pb.TILE_EDIT_MASK:
        number = type_number(request.nucleus_type, tiles.types) if request.nucleus_type else 0
        return edits.filled_in(
            own, tiles.images("types"), number, tiles.recipe.mpp, request.control_draws, request.seed
        )
    return edits.unedited(own)
