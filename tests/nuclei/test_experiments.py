import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.core.results import MASK_AREA_COLUMN, masking_column
from histoaudit.imaging.codec import encode
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.nuclei import UNTYPED
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.networks import Scorer, as_input, new_network
from histoaudit.statistics.challenges import Context
from histoaudit.statistics.feature import feature_of
from histoaudit.statistics.overlap import ExplainedTile, overlap_by_type
from histoaudit.statistics.units import Cohort
from tests.support.cohorts import claim
from tests.support.nuclei import DISC_TYPES, consep, discs, unsettle

CPU = torch.device("cpu")


def enrichments(overlap):
    return {each.kind: each.enrichment for each in overlap.baselines}


def overlap_of(saliency_of, random_saliency_of=None):
    tiles, rng = [], np.random.default_rng(0)
    for example in (discs(seed, 192) for seed in range(8)):
        noise = rng.integers(256, size=(192, 192))
        maps = (saliency_of(example, noise), random_saliency_of(example) if random_saliency_of else noise[::-1])
        tiles.append(ExplainedTile(example.pixels, *(each.astype(np.uint8) for each in maps), example.nuclei.type_map))
    return overlap_by_type("abcdefgh", tiles, DISC_TYPES, 0)[0]


@given(st.integers(0, 10**6))
def test_score_iou_and_sweep_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    saliency = rng.integers(256, size=(3, 16, 16), dtype=np.uint8)
    types = rng.choice(np.array([0, 0, 1, 2, UNTYPED], np.uint8), (3, 16, 16))
    tiles = [ExplainedTile(np.zeros((16, 16, 3), np.uint8), s, s, t) for s, t in zip(saliency, types, strict=True)]
    flat = tiles[0]._replace(saliency=0 * saliency[0])

    rows, flat_maps = overlap_by_type("abbc", [*tiles, flat], ["x", "y"], 0)

    assert flat_maps == 1
    for row, inside in zip(rows, (types > 0, types == 1, types == 2), strict=True):
        for point in row.sweep:
            salient = saliency / 256 >= point.threshold
            shared, by_patient = (salient & inside).sum(axis=(1, 2)), [0.5, 0.25, 0.25]
            assert point.score == pytest.approx(shared / salient.sum(axis=(1, 2)) @ by_patient)
            assert point.iou == pytest.approx(shared / (salient | inside).sum(axis=(1, 2)) @ by_patient)
        assert (row.score.value, row.iou.value) == pytest.approx((row.sweep[3].score, row.sweep[3].iou))
        assert enrichments(row)["random_network"].value == pytest.approx(1)


def test_a_map_that_ignores_nuclei_is_not_enriched():
    for row in overlap_of(lambda example, noise: noise):
        for kind in ("area", "displaced", "random_network"):
            assert enrichments(row)[kind].value == pytest.approx(1, abs=0.05)


def test_a_map_of_one_type_is_enriched_in_that_type_alone():
    _, large, small = overlap_of(lambda example, noise: 255 * (example.nuclei.type_map == 2))

    assert (small.score.value, small.iou.value, large.score.value) == (1, 1, 0)
    assert all(times.low > 1.5 for times in enrichments(small).values())


def test_a_map_of_edges_beats_the_area_but_not_the_edge_filter():
    def outlines(example, noise):
        grey = example.pixels.mean(axis=2)
        return 255 * (np.hypot(*np.gradient(grey)) > 20)

    times = enrichments(overlap_of(outlines)[0])

    assert times["area"].low > 1.1
    assert times["edges"].value == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("architecture", ["resnet18", "shufflenet_v2"])
def test_the_papers_masking_equals_zeroing_the_stem_of_the_plain_network(architecture):
    network = unsettle(new_network(architecture, None, torch.Generator().manual_seed(0)))
    own, other = discs(0, 97), discs(1, 97)
    maps = [[encode(each.nuclei.type_map, "png")] for each in (own, other)]

    scores = Ensemble([Scorer(network, CPU)], 97).score_silenced([encode(own.pixels, "png")], maps, 1)

    expected = []
    for kept in (own.nuclei.type_map != 1, other.nuclei.type_map != 1, np.ones((97, 97), bool)):
        mask = torch.tensor(kept[::2, ::2])
        with network.maxpool.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask):
            expected.append(network(as_input(own.pixels[None], CPU)).item())
    assert scores[0] == pytest.approx(expected[:2], rel=1e-4)
    assert scores[0, 0] != pytest.approx(expected[2], rel=1e-3)


def check_of_a_model_that_reads_darkness(shares_masked, subject):
    """The label is planted as darkness, and a share of each class's nuclei is called the feature."""
    rows, rng = [], np.random.default_rng(0)
    fields = [consep(f"train_{number}") for number in (1, 3, 6, 7, 8, 10, 13, 17, 19, 20, 23, 24)]
    for number, (example, y, x) in enumerate(itertools.product(fields, range(0, 800, 200), range(0, 800, 200))):
        window, label = np.s_[y : y + 200 : 2, x : x + 200 : 2], number % 2 == 0
        tile = (example.pixels[window] * (0.85 if label else 1)).astype(np.uint8)
        nuclei = example.nuclei.instances[window]
        chosen = (nuclei > 0) & (rng.random(len(example.nuclei) + 1) < shares_masked[label])[nuclei]
        row = {"patient": str(number), "slide": str(number), "fold": 0, "label": label, "score": -tile.mean()}
        masks = {"": chosen, masking_column("audit", 0): nuclei > 0} if subject == "nuclei" else {"": chosen}
        for prefix, mask in masks.items():
            arms = [prefix + arm for arm in ("masked", *(f"control_{draw}" for draw in range(5)))]
            row |= dict(zip(arms, -masked_and_controls(tile, mask, 0.5, 5, rng).mean(axis=(1, 2, 3)), strict=True))
        rows.append(row | ({MASK_AREA_COLUMN: chosen.mean()} if subject == "mask" else {}))
    return feature_of(Cohort(pd.DataFrame(rows), "patient"), Context(claim(relies_on="x"), True, 1))


def test_a_feature_that_lies_in_one_class_does_not_clear_a_shortcut():
    unguarded, typed, own = (check_of_a_model_that_reads_darkness((0.1, 0.9), each) for each in ("", "nuclei", "mask"))

    assert unguarded.outcome == "pass"
    assert typed.outcome != "pass"
    assert own.outcome == "not_run"
