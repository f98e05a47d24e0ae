"""A training that is interrupted goes on to the very same weights."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from histoaudit.api.services import private_socket, serve
from histoaudit.core.client import Client
from histoaudit.core.encoder_card import HeadRecipe
from histoaudit.core.errors import CallCancelledError, InputError, UnavailableError
from histoaudit.core.messages import to_message
from histoaudit.core.packs import put_pack
from histoaudit.core.recipes import TileRecipe, TrainingRecipe
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Manifest
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.imaging.codec import encode
from histoaudit.training.checkpoints import StoredCheckpoints, checkpoints_until_done
from histoaudit.training.fit import LabelledTiles, Schedule, fit
from histoaudit.training.fit_head import LabelledBags, fit_head
from histoaudit.v1 import training_pb2 as pb

CPU, DIGEST = torch.device("cpu"), "ab" * 32
LABELS = np.arange(16) % 2 == 0
IMAGES = [encode(each, "png") for each in np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)]
ROUNDS = 8


def network(**options):
    tiles = LabelledTiles(IMAGES, LABELS, 32)
    return fit("shufflenet_v2", None, tiles, tiles, Schedule(2, 4, 1e-3, 3), 0, CPU, **options)


def head(**options):
    bags = LabelledBags(torch.randn(48, 5, generator=torch.Generator().manual_seed(0)), np.full(16, 3), LABELS)
    return fit_head("attention", bags, bags, HeadRecipe(epochs=ROUNDS, batch_size=4), 0, CPU, **options)


def interrupted(train, checkpoints, at, error=KeyboardInterrupt):
    """Returns the round that it began with."""
    seen = []

    def on_progress(done, total):
        seen.append(done)
        if done == at:
            raise error("stop")

    with pytest.raises(error):
        train(checkpoints=checkpoints, on_progress=on_progress)
    return seen[0]


def assert_same(first, second):
    assert (first.validations, first.selected) == (second.validations, second.selected)
    assert first.weights.keys() == second.weights.keys()
    assert all(torch.equal(value, second.weights[name]) for name, value in first.weights.items())


@pytest.mark.parametrize(("train", "seed"), [(network, 0), *((head, seed) for seed in range(4))])
def test_interruptions_at_random_change_no_bit(store, train, seed):
    checkpoints = StoredCheckpoints(store, DIGEST, every_s=0)
    stops = sorted(np.random.default_rng(seed).choice(range(2, ROUNDS), 3, replace=False))

    starts = [interrupted(train, checkpoints, at) for at in stops]

    assert starts == [0, stops[0] - 1, stops[1] - 1]
    assert_same(train(checkpoints=checkpoints), train())


def test_a_short_training_writes_nothing(store):
    interrupted(head, StoredCheckpoints(store, DIGEST, Settings().checkpoint_s), 5, CallCancelledError)

    assert store.keys("") == []


def test_a_cancelled_training_keeps_the_work_since_its_last_checkpoint(store, monkeypatch):
    monkeypatch.setattr("histoaudit.training.state.WORTH_SAVING_S", 0)
    checkpoints = StoredCheckpoints(store, DIGEST, every_s=3600)

    interrupted(head, checkpoints, 5, CallCancelledError)

    assert checkpoints.load().rounds_done == 5


def test_a_checkpoint_is_plain_safetensors_and_a_damaged_one_is_not_used(store, tmp_path):
    checkpoints = StoredCheckpoints(store, DIGEST, every_s=0)
    interrupted(head, checkpoints, 5)
    path = tmp_path / "store" / checkpoints.key
    data = path.read_bytes()
    assert "module/classify.weight" in safetensors.torch.load_file(path)

    for place in [*range(200), *np.random.default_rng(0).integers(len(data), size=50)]:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        assert checkpoints.load() is None

    assert_same(head(checkpoints=checkpoints), head())


def test_a_store_that_is_away_does_not_stop_a_training(store, monkeypatch):
    def away(*_):
        raise UnavailableError("away")

    monkeypatch.setattr(store, "put_sealed", away)

    assert_same(head(checkpoints=StoredCheckpoints(store, DIGEST, every_s=0)), head())


def test_a_training_that_diverges_leaves_no_checkpoint(store):
    def diverge():
        with checkpoints_until_done(store, DIGEST, 0) as checkpoints:
            interrupted(head, checkpoints, 5)
            raise InputError("Training diverged.", "diverged")

    with pytest.raises(InputError):
        diverge()
    assert store.keys("") == []


def test_the_service_resumes_a_cancelled_call_and_then_removes_its_checkpoint(store, tmp_path):
    _, located = put_pack(store, ({"x": 0, "y": 0, "image": image} for image in IMAGES), "tile", None)
    table = pd.concat([located, pd.DataFrame({"x": 0, "y": 0, "label": LABELS})], axis=1)
    tiles = put_tile_list(store, table, TileRecipe(size_px=32), ["label"])
    request = pb.TrainModelRequest(
        architecture="shufflenet_v2",
        initial_weights="random",
        training_tiles=tiles,
        validation_tiles=tiles,
        recipe=to_message(TrainingRecipe(epochs=3, batch_size=4), pb.TrainingRecipe),
    )
    settings = Settings(store=str(tmp_path / "store"), checkpoint_s=0, parallel_calls=1, threads=1, device="cpu")
    steps = []

    def stop_at_three(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with private_socket() as socket, serve(["training"], socket, settings), Client({"training": socket}) as client:
        with pytest.raises(KeyboardInterrupt):
            client.call(request, stop_at_three)
        assert len(store.keys("checkpoints")) == 1
        output = client.call(request, lambda done, total: steps.append(done))
        resumed = store.get_json(output.manifest, Manifest)
        assert store.keys("checkpoints") == []
        store.delete(output.manifest)
        undisturbed = store.get_json(client.call(request).manifest, Manifest)

    assert 3 <= steps[0] <= steps[-1] == 11
    assert resumed.objects == undisturbed.objects
