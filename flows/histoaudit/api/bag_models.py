"""Puts an encoder or a column of feature files in the store, and tries the user's own head on their width."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from histoaudit.api.given_models import stage_given
from histoaudit.api.pasts import starting_past
from histoaudit.core.bags import put_features
from histoaudit.core.encoder_card import ENCODER_STAGE, FEATURE_FILE_STAGE, EncoderCard
from histoaudit.core.errors import InputError, SlideError, said_of
from histoaudit.core.files import file_sha256
from histoaudit.core.model_card import BagInput
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import KEPT, PLAIN
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Outcome, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.study_result import FeatureKind
from histoaudit.core.tables import put_table
from histoaudit.flows.plan import StagedFeatures, StagedModel
from histoaudit.imaging.resolution import pixel_size
from histoaudit.imaging.slides import read_header
from histoaudit.models.checkpoints import put_weights
from histoaudit.models.device import on_device
from histoaudit.models.encoder_files import find_encoder, read_encoder
from histoaudit.study.cohort import locate, stated_mpp, users_column
from histoaudit.study.feature_files import read_feature_file
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import BagSpec, GivenHeadSpec
from histoaudit.study.training_patients import TrainingPast

ENCODER = Stage(ENCODER_STAGE, version=1)
FEATURE_FILE = Stage(FEATURE_FILE_STAGE, version=2)
POOLINGS = {
    "own": "its own output",
    "cls": "its class token",
    "mean": "the mean of its patch tokens",
    "cls_mean": "its class token beside the mean of its patch tokens",
}


def stage_bag_model(
    store: Store, study: Study, model: BagSpec, settings: Settings, keep_files: bool = True
) -> StagedModel:
    """Without `keep_files`, feature files are read and checked but not copied."""
    with said_of(f"{study.path}, model '{model.name}' ({model.encoder or model.features})"):
        features, inputs = (
            _encoder(store, study, model, settings) if model.encoder else (_files(store, study, model, keep_files), [])
        )
        encoders_past = _encoders_past(study, model)
    staged = StagedModel()
    if isinstance(head := model.head, GivenHeadSpec):
        staged = stage_given(store, study, head, settings, BagInput(width=features.width, batch_axis=head.batch_axis))
    return staged.model_copy(
        update={"features": features, "inputs": [*inputs, *staged.inputs], "past": encoders_past | staged.past}
    )


def _encoders_past(study: Study, model: BagSpec) -> TrainingPast:
    is_local = model.weights or (model.encoder and locate(model.encoder, study.path).is_dir())
    return starting_past(model.trained_on, bool(is_local), study)


def _encoder(
    store: Store, study: Study, model: BagSpec, settings: Settings
) -> tuple[StagedFeatures, list[InputDigest]]:
    folder = locate(name := str(model.encoder), study.path)
    files = find_encoder(
        folder if folder.is_dir() else name, locate(model.weights, study.path) if model.weights else None
    )
    digests = {f"weights_{number}": file_sha256(path) for number, path in enumerate(files.weights)}

    def compute() -> Product:
        card, weights, width = on_device("cpu", settings.threads, lambda _: read_encoder(files, model.encoder_options))
        return Product({"card": store.put_json(card), "weights": put_weights(store, weights)}, {"width": width})

    parameters = {
        "options": model.encoder_options.model_dump(mode="json"),
        "files": [files.configuration, files.preprocessing],
    }
    outcome = ENCODER.run_once(store, digests, parameters, compute)
    card, width = store.get_json(outcome.manifest.objects["card"], EncoderCard), outcome.manifest.summary["width"]
    own_weights = f" with the weights in {model.weights}" if model.weights else ""
    origin = (
        f"the frozen encoder {name}{own_weights}, which saw each "
        f"whole tile at {card.input_px} px and gave {POOLINGS[card.pooling]}"
    )
    if not model.trained_on:
        origin += ", and is assumed never to have seen these patients' labels"
    inputs = [InputDigest(kind="model", name=model.weights or name, sha256=each) for each in digests.values()]
    return StagedFeatures(encoder=outcome.key, width=width, origin=origin), inputs


def _files(store: Store, study: Study, model: BagSpec, keep: bool) -> StagedFeatures:
    column, table = users_column(str(model.features)), locate(study.spec.slides, study.path)
    if column not in study.slides:
        raise InputError(f"{table} has no such column. 'features' names a column of .h5 files.", "missing_column")
    if len(blank := study.slides["slide"][study.slides[column] == ""]):
        raise InputError(
            f"{len(blank)} slides have no file, such as {blank.iloc[0]}. Add them, or remove their rows.", "empty_cell"
        )
    staged = {
        row["slide"]: _stage_file(store, row, locate(row[column], table), model.tile_level0_px, keep)
        for row in study.slides.to_dict("records")
    }
    kinds = {name: FeatureKind(**each.manifest.summary["kind"]) for name, each in staged.items()}
    ((kind, _),) = Counter(kinds.values()).most_common(1)
    if odd := next((name for name, each in kinds.items() if each != kind), None):
        raise InputError(
            f"most files hold {kind}, but that of {odd} holds {kinds[odd]}. A head could tell such slides apart by "
            "that alone. Extract all of them alike.",
            "mixed_features",
        )
    origin = f"the files in column '{model.features}', which {kind.tool} wrote"
    if kind.encoder:
        origin += f" with the encoder {kind.encoder}"
    files = {name: each.key for name, each in staged.items()}
    return StagedFeatures(files=files, kind=kind, width=kind.width, origin=origin)


def _stage_file(store: Store, row: Mapping[Any, Any], path: Path, tile_level0_px: int | None, keep: bool) -> Outcome:
    """Its manifest is like that of a tiled slide. The slide's own file, if there is one, gives only its size."""
    header, mpp, digest = None, stated_mpp(row), file_sha256(path)
    with suppress(SlideError):
        header = None if row["path"] == str(path) else read_header(row["path"])
        mpp = pixel_size(header, mpp) if header else mpp

    slide_px = (header.width_px, header.height_px) if header else None

    def compute() -> Product:
        read = read_feature_file(path, mpp, tile_level0_px, slide_px)
        grid = pd.DataFrame(read.corners_level0, columns=["x", "y"]).assign(
            status=KEPT, features_row=range(len(read.features))
        )
        objects = {
            "grid": put_table(store, grid, "tile_grid", digest),
            "thumbnail": store.put(read.tile_map(), "png", digest),
            **({"features": put_features(store, {PLAIN: read.features}, digest)} if keep else {}),
        }
        summary = {
            **dict(zip(("width_px", "height_px", "rows", "columns"), (*read.slide_px, *read.grid_shape), strict=True)),
            "side_level0_px": read.side_level0_px,
            "slide_mpp": mpp,
            "has_slide": header is not None,
            "measures": {},
            "tiles": len(grid),
            "kind": read.kind.model_dump(),
            "features_sha256": hashlib.sha256(read.features.tobytes()).hexdigest(),
        }
        return Product(objects, summary)

    parameters = {"mpp": mpp, "tile_level0_px": tile_level0_px, "slide_px": slide_px, "keep": keep}
    return FEATURE_FILE.run_once(store, {"slide": digest}, parameters, compute, slide=digest)
