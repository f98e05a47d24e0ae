import json

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image

from histoaudit.api import evaluate_segmenter, segment_nuclei, tile_slides, train_segmenter
from histoaudit.core.errors import InputError
from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.imaging.nuclei import Example, Nuclei
from histoaudit.imaging.reference import to_stains
from histoaudit.models.segmenter_files import load_segmenter
from histoaudit.segmentation import neural
from histoaudit.segmentation.crops import Crops
from histoaudit.segmentation.metrics import compare
from tests.support.needs import histoaudit
from tests.support.nuclei import DISC_TYPES, disc_table, discs, needs_gpu


def test_it_learns_to_find_split_and_name_nuclei_that_it_has_not_seen(tmp_path, light_segmenter):
    table = disc_table(tmp_path, seeds=[50, 51], split="test")

    done = histoaudit(
        "nuclei", "evaluate", table, "--model", light_segmenter, "--types", "large,small", "--out", tmp_path
    )

    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "evaluation.json").read_text())
    assert result["pq"] > 0.7
    assert {row["type"] for row in result["types"] if row["f1"] > 0.85} == set(DISC_TYPES)
    assert f"PQ {result['pq']:.3f}" in done.stdout


def test_its_geojson_names_the_types_and_reads_back_as_the_same_nuclei(tmp_path, light_segmenter):
    Image.fromarray(discs(7).pixels).save(image := tmp_path / "a.png")
    (file,) = segment_nuclei([image], tmp_path / "out", model=light_segmenter, slide_mpp=0.25)
    (tmp_path / "table.csv").write_text("file,mpp,instances\na.png,0.25,out/a.geojson\n")

    result = evaluate_segmenter([tmp_path / "table.csv"], model=light_segmenter)

    assert set(file.nuclei_by_type) == set(DISC_TYPES)
    assert result.pq == 1
    assert [row.f1 for row in result.types] == [1, 1]


def test_windows_do_not_show_in_the_result(light_segmenter, monkeypatch):
    network, card = load_segmenter(light_segmenter.read_bytes())
    segmenter, pixels = neural.NeuralSegmenter(network, card.mpp, card.outputs, "cpu", 2), discs(3).pixels[:, :333]
    whole = segmenter.segment(pixels, 0.25)

    monkeypatch.setattr(neural, "LIGHT_WINDOW_PX", 64)

    assert compare(whole, segmenter.segment(pixels, 0.25)).pq > 0.95


@needs_gpu
def test_a_gpu_finds_the_cpus_nuclei(light_segmenter):
    network, card = load_segmenter(light_segmenter.read_bytes())

    on_cpu, on_gpu = (
        neural.NeuralSegmenter(network, card.mpp, card.outputs, device, 2).segment(discs(3).pixels, 0.25)
        for device in ("cpu", "cuda")
    )

    assert compare(on_cpu, on_gpu).pq > 0.99


def test_a_teacher_labels_the_users_own_tiles_and_training_repeats_from_the_seed(tmp_path, light_segmenter):
    Image.fromarray(discs(1).pixels).save(image := tmp_path / "a.png")
    (tiled,) = tile_slides([image], tmp_path, size_px=96, slide_mpp=0.25, stain="none")

    def train(name, **options):
        card = train_segmenter([tiled.table], tmp_path / name, steps=2, weights="random", **options)
        return card, safetensors.torch.load_file(tmp_path / name)["heads.weight"]

    (card, first), (_, again) = (train(name, teacher=light_segmenter) for name in "ab")
    untyped, _ = train("c", teacher="watershed")

    assert card.types == tuple(DISC_TYPES)
    assert card.training["nuclei"] >= len(discs(1).nuclei)
    assert torch.equal(first, again)
    assert untyped.types == ()
    with pytest.raises(InputError, match="name a --teacher"):
        train("d")
    with pytest.raises(InputError, match="exists already"):
        train("a", teacher="watershed")


def test_crops_keep_their_nuclei_on_their_pixels():
    example = discs(0)
    white = Example("", np.full_like(example.pixels, 250), 0.25, example.nuclei)
    white.pixels[example.nuclei.instances > 0] = 30

    batch = Crops([white], 0.5, 96, to_stains(DEFAULT_REFERENCE)).batch(16, np.random.default_rng(0))

    dark = batch.pixels.mean(axis=3) < 140
    assert (dark & batch.nuclear).sum() / (dark | batch.nuclear).sum() > 0.85
    assert not batch.known.all()
    np.testing.assert_array_equal(batch.types > 0, batch.nuclear)


def test_test_images_are_not_trained_on_by_default(tmp_path, caplog):
    rows = pd.read_csv(disc_table(tmp_path, seeds=range(3))).assign(split=["Train", "test", "train"])
    rows.to_csv(tmp_path / "table.csv", index=False)

    card = train_segmenter([tmp_path / "table.csv"], tmp_path / "m", types=DISC_TYPES, steps=1, weights="random")

    assert card.training["images"] == 2
    assert len(evaluate_segmenter([tmp_path / "table.csv"]).images) == 1
    assert [message.partition(" not ")[2] for message in caplog.messages] == ["'train': 1.", "'test': 2."]


@pytest.mark.parametrize(
    ("mask", "types", "cause"),
    [
        (lambda numbers: numbers, [], "0 types are named"),
        (lambda numbers: numbers[:50], DISC_TYPES, "must be equal"),
        (lambda numbers: 255 * (numbers > 0), DISC_TYPES, "as a map of classes does"),
        (lambda numbers: (1 + numbers % 3) * (numbers > 0), DISC_TYPES, "as a map of classes does"),
        (lambda numbers: 0 * numbers, DISC_TYPES, "no nucleus"),
    ],
)
def test_bad_examples_are_named(tmp_path, mask, types, cause):
    table = disc_table(tmp_path, seeds=[0])
    Image.fromarray(mask(discs(0).nuclei.instances).astype(np.uint16)).save(tmp_path / "0_instances.png")

    with pytest.raises(InputError, match=cause):
        train_segmenter([table], tmp_path / "m", types=types, steps=1, weights="random")
    assert not (tmp_path / "m").exists()


def test_numbers_with_gaps_keep_their_own_types():
    nuclei = Nuclei.of(np.array([[900, 900, 900, 0, 4]]), np.array([[2, 0, 0, 3, 1]], np.uint8))

    assert nuclei.instances.tolist() == [[2, 2, 2, 0, 1]]
    assert nuclei.type_map.tolist() == [[2, 2, 2, 0, 1]]


def test_names_that_meet_nothing_stop_training_before_it_starts(tmp_path):
    table = disc_table(tmp_path, seeds=[0])
    with pytest.raises(InputError, match="No class is called 'lage'"):
        train_segmenter(
            [table], tmp_path / "m", types=DISC_TYPES, renamed={"lage": "tumour"}, steps=1, weights="random"
        )
    table.write_text(table.read_text().replace("instances,types", "instances,type"))
    with pytest.raises(InputError, match="no nucleus has one"):
        train_segmenter([table], tmp_path / "m", types=DISC_TYPES, steps=1, weights="random")
