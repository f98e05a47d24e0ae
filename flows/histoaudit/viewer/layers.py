"""One audit's scores, saliency and nuclei on one slide.

What the run did not compute is asked of the services, a few tiles at a time. The store keeps their answers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histoaudit.core.atlas import FoldPatients
from histoaudit.core.bags import put_bag_list
from histoaudit.core.client import Client
from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import MAX_NUCLEI_MPP
from histoaudit.core.packs import PackedImages
from histoaudit.core.stages import Manifest
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.masks import mask_request
from histoaudit.imaging.codec import decode
from histoaudit.imaging.nuclei import UNTYPED, Nuclei
from histoaudit.imaging.shapes import Shapes, outlined
from histoaudit.study.model_specs import GivenSpec
from histoaudit.v1 import attribution_pb2
from histoaudit.v1.inference_pb2 import EncodeTilesRequest, ScoreBagsRequest, ScoreTilesRequest
from histoaudit.viewer.finished_run import FinishedRun

BATCH_PIXELS = 1 << 22  # over all its models; a click waits for the batch that is under way
MIN_BATCH_TILES, MAX_BATCH_TILES = 16, 1024
NUCLEI_BLOCK_PX = 512


@dataclass(frozen=True)
class Scorers:
    folds: list[int]
    saw_patient: bool


def scorers_for(patient: str, folds: Sequence[FoldPatients]) -> Scorers:
    """As in the audit, the first fold that tests the patient. Or else all that never saw them; or else, all."""
    unseen = [number for number, fold in enumerate(folds) if patient not in fold.seen]
    testing = [number for number in unseen if patient in folds[number].tested]
    return Scorers(testing[:1] or unseen or list(range(len(folds))), saw_patient=not unseen)


class Layers:
    def __init__(self, run: FinishedRun, client: Client, audit_number: int, slide_number: int) -> None:
        self.run, self._client = run, client
        self.audit, self.slide = run.result.audits[audit_number], run.slide(audit_number, slide_number)
        self.predictor, places = run.result.predictors[audit_number], run.atlas.audits[audit_number]
        self.threshold_logit = self.audit.threshold or 0.0
        self.task = run.study.spec.tasks[self.audit.task]
        self.source = run.plan.expectations[self.audit.task].source
        self.scorers = scorers_for(self.slide.row["patient"], places.folds)
        self.labels = self.slide.annotated.labels(self.task)
        self._models = [places.models[fold] for fold in self.scorers.folds]
        audited = run.scores(audit_number)
        audited = audited[audited["slide"] == self.slide.row["slide"]]
        # NaN for a tile that the audit did not score.
        audited = self.slide.tiles[["x", "y"]].merge(audited, "left", ["x", "y"])
        self.audited_scores = audited["tile_score" if self.predictor.scores_bags else "score"].to_numpy(float)
        self.attention = audited["attention"].to_numpy(float)
        seen = ".seen-in-training" if self.scorers.saw_patient else ""
        self.slide_stem = run.slide_stems[slide_number]
        self.heatmap_file = f"{self.slide_stem}.{run.audit_stems[audit_number]}{seen}.geojson"

    @cached_property
    def why_no_model(self) -> str:
        """A run's folder may come from a stranger, so opening it runs no model's code unasked."""
        spec = next(model for model in self.run.plan.spec.models if model.name == self.audit.model)
        if isinstance(spec, GivenSpec) and spec.closed:
            return "A closed product has no saliency, and scores only for the tiles that were audited."
        if self.predictor.scores_bags and not self.predictor.trained_here:
            return "This head scores only whole bags, so each audited tile has its slide's score."
        if (code := self.run.plan.models[spec.name].code_sha256) and code not in self.run.trusted_code:
            return (
                "This model is code. For its saliency and its other tiles' scores, start the viewer with --trust-code."
            )
        return ""

    @property
    def why_no_saliency(self) -> str:
        return self.why_no_model or ("A head on frozen features has no saliency." if self.predictor.bags else "")

    @cached_property
    def batches(self) -> list[NDArray[np.intp]]:
        """The tiles that are yet to be scored, neighbours together."""
        if self.why_no_model:
            return []
        if self.predictor.bags:  # the run has encoded the slide, so little is left to do
            return [waiting] if len(waiting := np.flatnonzero(np.isnan(self.audited_scores))) else []
        size = BATCH_PIXELS // (len(self._models) * self.predictor.recipe.size_px**2)
        size = min(max(size, MIN_BATCH_TILES), MAX_BATCH_TILES)
        in_order = np.concatenate(self._squares(math.isqrt(size)))
        waiting = in_order[np.isnan(self.audited_scores[in_order])]
        return [waiting[start : start + size] for start in range(0, len(waiting), size)]

    def score(self, batch: int) -> NDArray[np.float64]:
        if self.predictor.bags:
            return self._score_alone(self.batches[batch], self.predictor.bags.encoder)
        request = ScoreTilesRequest(
            models=self._models, tiles=self._list(self.batches[batch], ["patient", "slide"]), under_audit=True
        )
        return get_table(self.run.store, self._call(request).objects["tiles"], "scores")["score"].to_numpy()

    def _score_alone(self, numbers: NDArray[np.intp], encoder: str) -> NDArray[np.float64]:
        store, tiles = self.run.store, self.slide.tiles
        if encoder:
            encoded = self._call(
                EncodeTilesRequest(encoder=encoder, tiles=self._list(np.arange(len(tiles))), under_audit=True)
            )
            tiles = get_table(store, encoded.objects["index"], "feature_index")
        request = ScoreBagsRequest(
            heads=self._models, bags=put_bag_list(store, tiles.iloc[numbers].assign(bag=numbers))
        )
        return get_table(store, self._call(request).objects["scores"], "scores")["score"].to_numpy()

    def saliency(self, tile: int, positive: bool) -> bytes:
        """By the first of the models."""
        if self.why_no_saliency:
            raise InputError(self.why_no_saliency, "no_saliency")
        explained = attribution_pb2.EXPLAINED_CLASS_POSITIVE if positive else attribution_pb2.EXPLAINED_CLASS_NEGATIVE
        request = attribution_pb2.ExplainTilesRequest(
            model=self._models[0], tiles=self._list(np.array([tile])), explained_class=explained
        )
        return PackedImages(self.run.store, self._index(request), "saliency")[0]

    @property
    def why_no_nuclei(self) -> str:
        if self.predictor.tiles is None:
            return "Feature files have no pixels to find them in."
        if self.source.drawn is None and self.predictor.recipe.mpp > MAX_NUCLEI_MPP:
            return "The tiles are too coarse to find nuclei in."
        if self.source.drawn is not None and self.slide.row["slide"] not in self.source.drawn:
            return "The study read no such file for this slide."
        return ""

    @cached_property
    def blocks(self) -> list[NDArray[np.intp]]:
        """The tiles whose nuclei are found together."""
        return [] if self.why_no_nuclei else self._squares(max(1, NUCLEI_BLOCK_PX // self.predictor.recipe.size_px))

    def nuclei(self, block: int) -> Shapes:
        """As the audit sees them, tile by tile: a nucleus on a tile's edge is cut in two."""
        tiles = self.slide.tiles.iloc[self.blocks[block]]
        index = self._index(mask_request(self.run.store, tiles, self.predictor.recipe, self.source))
        masks, type_maps = (PackedImages(self.run.store, index, name) for name in ("mask", "types"))
        parts = []
        for row, (x, y, side) in enumerate(tiles[["x", "y", "side_level0_px"]].to_numpy().tolist()):
            types = decode(type_maps[row])
            found = Nuclei.of(decode(masks[row]), types * (types != UNTYPED))
            parts.append(outlined(found, (x, y, x + side, y + side)))
        return Shapes(np.concatenate([part.areas for part in parts]), np.concatenate([part.types for part in parts]))

    def _squares(self, tiles_across: int) -> list[NDArray[np.intp]]:
        tiles = self.slide.tiles
        span = tiles["side_level0_px"] * tiles_across
        return [np.asarray(rows) for rows in tiles.groupby([tiles["y"] // span, tiles["x"] // span]).indices.values()]

    def _list(self, tiles: NDArray[np.intp], columns: Sequence[str] = ()) -> str:
        return put_tile_list(self.run.store, self.slide.tiles.iloc[tiles], self.predictor.recipe, columns)

    def _index(self, request: Any) -> pd.DataFrame:
        return get_table(self.run.store, self._call(request).objects["index"], "image_index")

    def _call(self, request: Any) -> Manifest:
        request.tenant = self.run.store.tenant
        return self.run.store.get_json(self._client.call(request).manifest, Manifest)
