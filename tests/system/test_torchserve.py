"""Scoring through a real TorchServe process."""

import json
import shutil
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from histoaudit import api
from histoaudit.api.services import connect
from histoaudit.core.encoder_card import ENCODER_STAGE, HEAD_STAGE, EncoderOptions, HeadCard, HeadRecipe
from histoaudit.core.errors import HistoauditError, InputError, UnavailableError
from histoaudit.core.files import file_sha256
from histoaudit.core.model_card import GIVEN_STAGE, GivenCard, NetworkSource, Validation
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.registry import Registry
from histoaudit.core.settings import Settings
from histoaudit.core.stages import read_manifest
from histoaudit.core.store import Store
from histoaudit.core.study_result import BagModel
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.imaging.codec import encode
from histoaudit.inference.networks import tile_ensemble
from histoaudit.inference.torchserve import client as torchserve_client
from histoaudit.inference.torchserve.client import TorchServe
from histoaudit.inference.torchserve.folder import CONFIGURATION, read_addresses, read_keys, write_configuration
from histoaudit.inference.torchserve.handler import handle
from histoaudit.models.checkpoints import put_weights, read_model
from histoaudit.models.encoder_files import find_encoder, read_encoder
from histoaudit.models.given import load_network
from histoaudit.models.given_scorer import GivenScorer, probe_tiles
from histoaudit.models.heads import Head
from histoaudit.v1 import common_pb2
from histoaudit.v1.inference_pb2 import ScoreTilesRequest
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest
from tests.support.bags import write_timm_encoder
from tests.support.models import put_manifest, put_network, register
from tests.support.needs import histoaudit, shared
from tests.support.torchserve import KEY_LIFE_S, is_ready, on_free_ports, torchserve

RECIPE = TileRecipe(size_px=64, mpp=4)
TOLERANCE = 1e-4
PIXELS = {"pixels": probe_tiles(RECIPE.size_px)}
REQUEST = {"tensors": safetensors.numpy.save(PIXELS)}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A registry with three folds of a network, another network, and a head on an encoder. Each is exported apart."""
    root = tmp_path_factory.mktemp("ts")
    store = Store.open(Settings(store=str(root / "store")))
    register(store, "folds", [put_network(store, RECIPE, seed) for seed in range(3)], RECIPE)
    register(store, "other", [put_network(store, RECIPE, 9)], RECIPE)
    write_timm_encoder(root / "encoder")
    card, weights, width = read_encoder(find_encoder(root / "encoder", None), EncoderOptions())
    encoder = put_manifest(store, ENCODER_STAGE, card=store.put_json(card), weights=put_weights(store, weights))
    step = Validation(step=0, loss=0)
    untrained = {"training": HeadRecipe(), "seed": 0, "training_tiles": 0, "validations": [step], "selected": step}
    head = put_manifest(
        store,
        HEAD_STAGE,
        card=store.put_json(HeadCard(kind="attention", device="cpu", **untrained)),
        weights=put_weights(store, Head("attention", width).state_dict()),
    )
    bags = BagModel(encoder=encoder, files=None, tile_level0_px=None, by_slide=True, folds=[])
    register(store, "head", [head], RECIPE, bags)
    register(store, "of-files", [head], None, bags.model_copy(update={"encoder": ""}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOAUDIT_STORE", str(root / "store"))
        archives = {name: api.export_model(name, root / name) for name in ("folds", "other", "head")}
        yield SimpleNamespace(root=root, store=store, archives=archives, registry=Registry(store))


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(torchserve_client, "PATIENCE_S", 2.5)


def predicted(model, out):
    (done,) = api.predict([shared("slides/CMU-1-Small-Region.svs")], out, model=model)
    return pd.read_parquet(out / "CMU-1-Small-Region.parquet").assign(of_slide=done.prediction.score)


def assert_equal_scores(served, own):
    assert own["score"].std() > 10 * TOLERANCE
    pd.testing.assert_frame_equal(served, own, rtol=0, atol=TOLERANCE)


@pytest.fixture(scope="module")
def service(lab):
    """An inference service that is set to TorchServe; and scoring by it, never from the store's cache."""
    slide, folder = shared("slides/CMU-1-Small-Region.svs"), lab.root / "folds"
    on_free_ports(folder)
    with connect(Settings(torchserve=folder, slide_roots=[str(slide)])) as client:
        request = TileSlideRequest(slide=SlideSource(path=str(slide)), recipe=common_pb2.TileRecipe(size_px=64, mpp=4))
        objects = read_manifest(lab.store, client.call(request).manifest, "tiling").objects
        tiles = get_table(lab.store, objects["grid"], "tile_grid").query("status == 'kept'")

        def score(model, under_audit=False):
            named = tiles.assign(tile_object=objects["tiles"], slide=str(time.time_ns()), patient="p")
            key = put_tile_list(lab.store, named, RECIPE, ["slide", "patient"])
            output = client.call(
                ScoreTilesRequest(models=lab.registry.get(model).models, tiles=key, under_audit=under_audit)
            )
            scores = read_manifest(lab.store, output.manifest, "scoring").objects["tiles"]
            return get_table(lab.store, scores, "scores")[["x", "y", "score"]]

        yield score


@pytest.fixture(scope="class")
def folder(lab, service):
    with torchserve(lab.root / "folds"):
        yield lab.root / "folds"


class TestWhileItRuns:
    def test_the_service_and_predict_give_the_scores_of_this_process(self, folder, service, tmp_path, monkeypatch):
        own = predicted("folds", tmp_path / "own")
        monkeypatch.setenv("HISTOAUDIT_TORCHSERVE", str(folder))
        monkeypatch.setattr("histoaudit.models.checkpoints.Scorer", None)  # no network can be built here

        assert_equal_scores(predicted("folds", tmp_path / "served"), own)
        assert_equal_scores(service("folds"), own[["x", "y", "score"]])

    def test_the_papers_masking_is_the_same_too(self, lab, folder):
        models = [read_model(lab.store, key) for key in lab.registry.get("folds").models]
        tiles = [encode(tile, "png") for tile in PIXELS["pixels"]]
        masks = [encode((tile[..., 0] > 150).astype(np.uint8), "png") for tile in PIXELS["pixels"]]
        own, served = (tile_ensemble(models, 64, Settings(torchserve=each), CPU) for each in (None, folder))

        silenced = served.score_silenced(tiles, [masks], 1)

        np.testing.assert_allclose(silenced, own.score_silenced(tiles, [masks], 1), rtol=0, atol=TOLERANCE)
        assert np.abs(silenced[:, 0] - served.score(tiles)).min() > 10 * TOLERANCE

    def test_a_model_that_is_not_served_is_refused_unless_it_is_under_audit(self, folder, service):
        with pytest.raises(InputError, match="models export") as refused:
            service("other")

        assert refused.value.reason == "model_not_served"
        assert service("other", under_audit=True)["score"].std() > 0

    def test_an_expired_key_is_renewed_for_several_callers_at_once(self, lab, folder):
        name, before = lab.archives["folds"].stem, read_keys(folder)
        time.sleep(KEY_LIFE_S)

        with ThreadPoolExecutor(4) as pool:
            scores = list(pool.map(lambda _: TorchServe(folder).outputs(name, PIXELS), range(4)))

        assert read_keys(folder).inference != before.inference
        assert np.ptp(scores, axis=0).max() == 0

    def test_a_caller_without_the_keys_is_refused(self, lab, folder, tmp_path):
        shutil.copy(folder / "config.properties", tmp_path)
        (tmp_path / "key_file.json").write_text(json.dumps({"inference": {"key": "no"}, "API": {"key": "no"}}))

        with pytest.raises(UnavailableError, match="refuses its key"):
            TorchServe(tmp_path).outputs(lab.archives["folds"].stem, PIXELS)

    def test_another_version_of_the_preprocessing_is_refused(self, lab, folder, monkeypatch):
        monkeypatch.setattr(torchserve_client, "VERSION", "99")

        with pytest.raises(HistoauditError, match="same version"):
            TorchServe(folder).outputs(lab.archives["folds"].stem, PIXELS)


def test_scoring_fails_while_it_is_down_and_recovers_after_a_restart(lab, service, tmp_path, monkeypatch):
    """It comes back with an encoder as well, which it also loads under the name of another model."""
    folder, own = lab.root / "folds", predicted("head", tmp_path / "own")
    with pytest.raises(UnavailableError) as down:
        service("folds")
    assert down.value.reason == "torchserve_unavailable"
    assert not is_ready(folder)

    folds, head, other = (lab.archives[name] for name in ("folds", "head", "other"))
    for name in (head.name, "copy.mar"):
        shutil.copy(head, folder / "models" / name)
    with torchserve(folder, "--models", folds.name, head.name, f"{other.stem}=copy.mar"):
        assert_equal_scores(service("folds"), service("folds", under_audit=True))
        with pytest.raises(HistoauditError) as mistaken:
            service("other")
        assert mistaken.value.reason == "wrong_model"
        monkeypatch.setenv("HISTOAUDIT_TORCHSERVE", str(folder))
        monkeypatch.setattr("histoaudit.models.stored_heads.StoredEncoder.on", None)
        assert_equal_scores(predicted("head", tmp_path / "served"), own)


def test_export_writes_the_networks_alone_and_keeps_the_users_configuration(lab, tmp_path):
    (tmp_path / "config.properties").write_text("mine")

    done = histoaudit("models", "export", "other", "--out", tmp_path)

    (archive,) = (tmp_path / "models").iterdir()
    assert (done.returncode, archive.name) == (0, lab.archives["other"].name)
    assert (tmp_path / "config.properties").read_text() == "mine"
    stored = [Path(name) for name in zipfile.ZipFile(archive).namelist() if name.startswith("store/")]
    assert sorted(path.parent.name for path in stored) == ["manifests", "objects", "objects"]
    with pytest.raises(InputError, match="feature files"):
        api.export_model("of-files", tmp_path)


def handled(archive, folder, *requests):
    """By the handler alone, as a worker would call it."""
    zipfile.ZipFile(archive).extractall(folder)
    context = SimpleNamespace(system_properties={"model_dir": str(folder), "gpu_id": None})
    return [json.loads(each) for each in handle(list(requests), context)]


def test_a_factorys_own_normalisation_is_kept_and_changed_code_is_refused(lab, tmp_path):
    (code := tmp_path / "mine.py").write_text("def build():\n    return lambda x: x[:, 0].mean((1, 2))\n")
    source = NetworkSource(form="factory", name="build", path=str(code), code_sha256=file_sha256(code))
    inputs = {"size_px": 64, "mpp": 4, "normalised": True, "mean": (0.5, 0, 0), "std": (0.1, 1, 1)}
    card = GivenCard(source=source, output="logit", negated=True, **inputs)
    network = load_network(source, b"", [source.code_sha256], CPU)
    checks = {"built_sha256": network.built_sha256, "probe_scores": GivenScorer(network, card, CPU).probe()}
    manifest = put_manifest(lab.store, GIVEN_STAGE, card=lab.store.put_json(card.model_copy(update=checks)))
    register(lab.store, "mine", [manifest], RECIPE, code_sha256=source.code_sha256)
    archive, trusted = api.export_model("mine", tmp_path), code.read_text()

    code.write_text(trusted.replace("0]", "1]"))
    (changed,) = handled(archive, tmp_path / "worker", REQUEST)
    code.write_text(trusted)
    (reply,) = handled(archive, tmp_path / "worker", REQUEST)

    assert (changed["reason"], changed["outputs"]) == ("model_changed", [])
    expected = -(PIXELS["pixels"][..., 0].mean((1, 2)) / 255 - 0.5) / 0.1
    np.testing.assert_allclose(reply["outputs"], expected, rtol=0, atol=TOLERANCE)


def test_the_handler_tells_another_caller_where_to_go(lab, tmp_path):
    (reply,) = handled(lab.archives["other"], tmp_path, {"body": b"a PNG"})

    assert ("histoaudit predict" in reply["error"], reply["outputs"]) == (True, [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grpc_inference_address=127.0.0.1", "grpc_inference_address=torchserve.invalid", "this machine only"),
        (CONFIGURATION["management_address"], "https://127.0.0.1:8081", "this machine only"),
        ("grpc_inference_port", "#grpc_inference_port", "does not state 'grpc_inference_port'"),
    ],
)
def test_a_configuration_that_would_expose_tiles_or_keys_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match="models export"):
        read_addresses(tmp_path)
    write_configuration(tmp_path)
    path = tmp_path / "config.properties"
    path.write_text(path.read_text().replace(old, new))

    with pytest.raises(InputError, match=message):
        read_addresses(tmp_path)
