import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.imaging.edits import displace, masked_and_controls
from histoaudit.imaging.reference import to_stains
from histoaudit.segmentation.watershed import WatershedSegmenter
from tests.support.needs import shared

WATERSHED = WatershedSegmenter(to_stains(DEFAULT_REFERENCE))
PINK, PURPLE = (225, 150, 190), (70, 40, 120)


def with_discs(centres, radius=7):
    y, x = np.indices((96, 96))
    mask = np.any([np.hypot(y - cy, x - cx) <= radius for cy, cx in centres], axis=0)
    return np.where(mask[..., None], PURPLE, PINK).astype(np.uint8), mask


def test_touching_nuclei_are_split():
    tile, mask = with_discs([(20, 20), (60, 50), (60, 62)])

    instances = WATERSHED.segment(tile, 0.5).instances

    assert sorted([instances[20, 20], instances[60, 50], instances[60, 62]]) == [1, 2, 3]
    assert ((instances > 0) == mask).mean() > 0.99


@pytest.mark.parametrize("colour", [PINK, (250, 250, 250)])
def test_a_tile_without_nuclei_has_none(colour):
    tile = np.random.default_rng(0).normal(colour, 4, (96, 96, 3)).clip(0, 255).astype(np.uint8)
    assert not WATERSHED.segment(tile, 0.5).instances.any()


@pytest.mark.parametrize("ink", [(40, 40, 40), (20, 90, 190), (40, 140, 90)])
def test_ink_is_not_taken_for_nuclei(ink):
    tile, mask = with_discs([(20, 20), (20, 70)])
    tile[50:] = ink

    assert ((WATERSHED.segment(tile, 0.5).instances > 0) == mask).mean() > 0.99


def test_real_nuclei_are_found_without_covering_the_tissue():
    hits, areas = [], []
    for name, points in list(pd.read_csv(shared("breast/nuclei_points.csv")).groupby("slide"))[3::12]:
        mask = WATERSHED.segment(np.array(Image.open(shared("breast") / name)), 0.5).instances > 0
        hits += list(mask[points["y"].clip(upper=len(mask) - 1), points["x"].clip(upper=mask.shape[1] - 1)])
        areas.append(mask.mean())

    assert np.mean(hits) > 0.85
    assert np.mean(areas) < 0.35


def test_filling_removes_the_nuclei_and_the_controls_leave_most():
    tile, mask = with_discs([(20, 20), (60, 50), (30, 75)])

    masked, *controls = masked_and_controls(tile, mask, 0.5, 5, np.random.default_rng(0))

    assert np.abs(masked.astype(int) - PINK).max() <= 1
    assert np.mean([(control[mask] == PURPLE).all(axis=1).mean() for control in controls]) > 0.8


def test_mask_and_controls_change_the_same_area():
    tile = np.random.default_rng(0).integers(0, 200, (96, 96, 3), np.uint8)

    edited = masked_and_controls(tile, with_discs([(40, 40)])[1], 0.5, 5, np.random.default_rng(0))

    areas = (edited != tile).any(axis=3).sum(axis=(1, 2))
    assert areas.min() == areas.max() > np.pi * 7**2


@pytest.mark.parametrize("everything", [False, True])
def test_an_empty_or_a_full_mask_is_no_special_case(everything):
    tile = with_discs([(20, 20)])[0]

    edited = masked_and_controls(tile, np.full((96, 96), everything), 0.5, 5, np.random.default_rng(0))

    assert (edited == (edited[0, 0, 0] if everything else tile)).all()


@given(st.integers(0, 1000))
def test_a_displaced_mask_keeps_its_area_and_leaves_its_place(seed):
    mask = with_discs([(48, 20)], radius=5)[1]

    moved = displace(mask, np.ones_like(mask), np.random.default_rng(seed))

    assert moved.sum() == mask.sum()
    assert not (moved & mask).any()


def test_displaced_masks_stay_on_tissue():
    mask, tissue = with_discs([(48, 20)], radius=5)[1], np.indices((96, 96))[1] < 48

    shares = [tissue[displace(mask, tissue, np.random.default_rng(seed))].mean() for seed in range(50)]

    assert np.mean(shares) > 0.9
