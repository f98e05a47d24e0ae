"""Scores one slide through the tiling and inference services."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from histoaudit.api.scored_slides import bag_sizes, beyond_scope, no_tiles, pooled, regional_files, scored_feature_file
from histoaudit.core.bags import put_bag_list, put_features
from histoaudit.core.errors import HistoauditError, InputError, SlideError
from histoaudit.core.gateway_messages import model_message
from histoaudit.core.messages import to_message
from histoaudit.core.permits import PREDICTION_FILE, Permit
from histoaudit.core.predictions import ScoredSlide
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.registry import Registry
from histoaudit.core.repair import repairing, using_model
from histoaudit.core.results import KEPT, PLAIN
from histoaudit.core.scratch import temporary_file
from histoaudit.core.slide_files import find_slide
from histoaudit.core.store import encode_json
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.calls import fan_out, fan_out_tolerating
from histoaudit.flows.model_steps import gather
from histoaudit.imaging.slides import read_header
from histoaudit.tiling.grid import plan_grid
from histoaudit.tiling.outlined import inside_outlines
from histoaudit.v1 import gateway_pb2 as pb
from histoaudit.v1.common_pb2 import TileRecipe
from histoaudit.v1.inference_pb2 import EncodeTilesRequest, ScoreBagsRequest, ScoreTilesRequest
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest
from histoaudit.worker.job import Job
from histoaudit.worker.workspace import Workspace


def score_slide(job: Job, workspace: Workspace, request: pb.ScoreSlideRequest) -> pb.ScoreSlideResponse:
    permit = Permit.of(job.store, Registry(job.store).get(request.model))
    permit.require_scoring(request.HasField("annotation"), request.all_tissue)  # it may have changed in the queue
    annotation = workspace.local(request.annotation.name) if request.HasField("annotation") else None
    mpp = request.slide_mpp if request.HasField("slide_mpp") else None
    notices = list(filter(None, [*permit.notices, beyond_scope(permit.model.predictor, annotation)]))
    score = _of_pixels if permit.model.predictor.tiles else _of_feature_file

    def attempt() -> ScoredSlide:
        with workspace.session(job.operation.store, under_audit=False), using_model(job.store, permit.model):
            return score(job, workspace, permit.model, request.slide, mpp, annotation)

    scored = repairing(attempt)
    scored = replace(scored, beyond_scope=" ".join(notices))
    job.begin("Writing the results", 1)
    job.keep(PREDICTION_FILE, encode_json(scored.prediction, indent=2))
    if permit.gives_heatmaps:
        for name, parts in regional_files(scored).items():
            with temporary_file() as file:
                file.writelines(parts)
                job.keep_file(name, file, grant=permit.heatmap_grant(job.store))
    return pb.ScoreSlideResponse(
        **scored.prediction.model_dump(include={"score", "probability", "call", "positive_share", "tiles"}),
        model=model_message(permit),
        notices=notices,
        files=job.result_files(),
    )


def _of_pixels(
    job: Job, workspace: Workspace, model: RegisteredModel, slide: pb.Slide, mpp: float | None, annotation: Path | None
) -> ScoredSlide:
    address = workspace.archived(slide.archived) if slide.archived else workspace.uploaded(slide.files[0].name)
    store, predictor, recipe = job.store, model.predictor, model.predictor.recipe
    try:
        _require_one_slide(job, workspace, address, slide)
        header = read_header(address)
        request = TileSlideRequest(slide=SlideSource(path=address, mpp=mpp), recipe=to_message(recipe, TileRecipe))
        (tiled,) = fan_out_tolerating("Tiling the slide", [request], lambda error: isinstance(error, SlideError))
        if isinstance(tiled, HistoauditError):
            raise tiled
        tiling = tiled.manifest
        grid = plan_grid(header, tiling.summary["slide_mpp"], recipe.size_px, recipe.mpp)
        tiles = get_table(store, tiling.objects["grid"], "tile_grid")
        wanted = tiles["status"] == KEPT
        if annotation:
            inside = inside_outlines(header, grid, annotation, predictor)
            wanted &= inside[tiles["y"] // grid.side_level0_px, tiles["x"] // grid.side_level0_px]
        if not wanted.any():
            raise no_tiles(predictor, annotation)
    except SlideError as error:
        raise SlideError(f"{address}: {error}", error.reason, "slide") from None
    own = dict.fromkeys(("patient", "slide"), tiling.inputs["slide"])  # so that no other slide shares its tables
    tiles = tiles[wanted].reset_index(drop=True).assign(tile_object=tiling.objects["tiles"], **own)
    if predictor.bags:
        encoding = EncodeTilesRequest(encoder=predictor.bags.encoder, tiles=put_tile_list(store, tiles, recipe))
        scores = _by_heads(job, model, gather(fan_out("Encoding tiles", [encoding]), "index", "feature_index"))
    else:
        scoring = ScoreTilesRequest(models=model.models, tiles=put_tile_list(store, tiles, recipe, list(own)))
        scores = gather(fan_out("Scoring tiles", [scoring]), "tiles", "scores")["score"].to_numpy()
    return ScoredSlide(
        model,
        *pooled(predictor, tiles[["x", "y"]].to_numpy(), scores),
        grid.side_level0_px,
        (grid.rows, grid.columns),
        store.get(tiling.objects["thumbnail"]),
        header.origin_px,
    )


def _of_feature_file(
    job: Job, workspace: Workspace, model: RegisteredModel, slide: pb.Slide, mpp: float | None, annotation: Path | None
) -> ScoredSlide:
    if len(slide.files) != 1:
        raise InputError(f"'{model.name}' takes one uploaded file of features. Give that.", "wrong_features", "slide")

    def by_heads(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        key = put_features(job.store, {PLAIN: features}, slide.files[0].sha256)
        return _by_heads(job, model, pd.DataFrame({"features_object": key, "features_row": rows}))

    return scored_feature_file(model, workspace.local(slide.files[0].name), mpp, annotation, by_heads)


def _by_heads(job: Job, model: RegisteredModel, located: pd.DataFrame) -> np.ndarray:
    sizes = bag_sizes(model.predictor, len(located))
    bags = located.assign(bag=np.arange(len(sizes)).repeat(sizes))
    request = ScoreBagsRequest(heads=model.models, bags=put_bag_list(job.store, bags))
    return gather(fan_out("Scoring bags", [request]), "scores", "scores").to_numpy()


def _require_one_slide(job: Job, workspace: Workspace, address: str, slide: pb.Slide) -> None:
    """Or the score of the first file would pass for that of all."""
    parts = {part.address for part in find_slide(address, job.settings).parts}
    shown = [each.name for each in slide.files if not Path(each.name).name.startswith(".")]
    if others := [name for name in shown if workspace.uploaded(name) not in parts]:
        raise InputError(
            f"{others[0]}: is no part of the slide {address}. Score each slide by itself, with the file to open first.",
            "not_one_slide",
            "slide.files",
        )
