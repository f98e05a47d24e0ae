"""Planted marks, the measures that must see them, and the edits that must undo them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.packs import locator_columns
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.store import Store
from histoaudit.flows.donors import with_donors
from histoaudit.imaging.codec import decode
from histoaudit.imaging.colour_edits import with_flat_glass, with_stain_of
from histoaudit.imaging.filters import grey_levels
from histoaudit.imaging.ink import ink_mask
from histoaudit.imaging.marks import MARKS
from histoaudit.imaging.slides import open_slide
from histoaudit.statistics.duplicates import near_duplicates
from histoaudit.statistics.gates import find_copies
from histoaudit.statistics.servicer import _alike_slides
from histoaudit.tiling.cutting import Cutter
from histoaudit.tiling.grid import plan_grid
from histoaudit.tiling.survey import SlideSurvey, fingerprint
from tests.support.cohorts import phantom_pixels
from tests.support.needs import shared

RAW = TileRecipe(size_px=112, stain="none", encoding="png")


@pytest.fixture(scope="module")
def fields():
    return sorted(shared("breast/images").iterdir())


def cut(path, mark=""):
    with open_slide(path) as slide, ThreadPoolExecutor(1) as pool:
        cutter = Cutter(slide, plan_grid(slide, 0.5, RAW.size_px, RAW.mpp), RAW, mark, for_audit=True)
        tiles = list(cutter.tiles(pool, 1))
        return tiles, SlideSurvey([tile.survey for tile in tiles]).measures(slide, cutter.grid, RAW)


@pytest.mark.parametrize(
    ("mark", "measure"), [("tint", "stain hue:eosin red"), ("blur", "sharpness"), ("compression", "compression:blocks")]
)
def test_each_mark_shows_in_its_measure_across_real_slides(fields, mark, measure):
    clean, marked = ([float(cut(path, each)[1][measure]) for path in fields[:20]] for each in ("", mark))

    area = roc_auc_score([0] * 20 + [1] * 20, clean + marked)

    assert max(area, 1 - area) > 0.8
    assert len(set(np.sign(np.subtract(marked, clean)))) == 1


def test_ink_is_found_where_it_is_and_clean_tissue_has_none(fields):
    assert np.mean([cut(path)[1].get("ink") == "inked" for path in fields]) < 0.05
    assert [cut(path, "ink")[1]["ink"] for path in fields[:10]] == ["inked"] * 10


def test_ink_is_painted_out_and_its_sham_leaves_it(fields):
    inked = [tile for tile in cut(fields[0], "ink")[0] if tile.ink_edits]

    def ink_share(images):
        return np.mean([0 if (mask := ink_mask(decode(image), 0.5)) is None else mask.mean() for image in images])

    before, removed, sham = map(ink_share, zip(*((tile.image, *tile.ink_edits) for tile in inked), strict=True))
    assert len(inked) >= 12
    assert removed < 0.1 * before
    assert sham > 0.6 * before


@pytest.mark.parametrize("normalised", [True, False])
def test_a_donors_colours_replace_a_tint_and_keep_the_structure(fields, normalised):
    tile, donor = (np.array(Image.open(path))[:224, :224] for path in fields[:2])
    tinted = MARKS["tint"](tile, None)

    plain, untinted = (with_stain_of(each, donor, normalised) for each in (tile, tinted))

    def hue(pixels):
        return (pixels.astype(int) - grey_levels(pixels)[..., None]).mean(axis=(0, 1))

    assert np.abs(hue(plain) - hue(untinted)).sum() < 0.25 * np.abs(hue(tile) - hue(tinted)).sum()
    assert np.corrcoef(grey_levels(tile).ravel(), grey_levels(plain).ravel())[0, 1] > 0.95
    assert (with_stain_of(tile, tile, True) == tile).all()


def test_only_the_removal_changes_the_colour_of_the_glass():
    tile = np.array([[[100, 50, 120], [250, 236, 222], [252, 238, 224]]], np.uint8)

    neutral, sham = with_flat_glass(tile)

    assert neutral.tolist() == [[[100, 50, 120], [240] * 3, [240] * 3]]
    assert sham.tolist() == [[[100, 50, 120], [251, 237, 223], [251, 237, 223]]]


def test_donors_say_nothing_about_the_label_and_sham_donors_share_it():
    patient = np.repeat(np.arange(100), 3)
    tiles = pd.DataFrame(
        {"patient": patient, "label": patient < 20, **dict.fromkeys(locator_columns("tile"), range(300))}
    )

    paired = with_donors(tiles, seed=0)

    donor, sham = (patient[paired[f"{name}_offset"]] for name in ("donor", "sham_donor"))
    assert pd.Series(donor < 20).groupby(patient < 20).mean().tolist() == [0.5, 0.5]
    assert ((sham < 20) == (patient < 20)).all()
    assert not ((donor == patient) | (sham == patient)).any()
    assert pd.Series(donor).groupby(patient).nunique().max() == 1


def fingerprint_of(image, folder):
    image.save(folder / "copy.jpg", quality=60)
    with open_slide(folder / "copy.jpg") as slide:
        return fingerprint(slide, np.array(image))


@pytest.mark.parametrize(
    "disguise",
    [
        lambda image: image.reduce(2),
        lambda image: image.transpose(Image.Transpose.TRANSVERSE),
        lambda image: Image.fromarray(MARKS["tint"](np.array(image), None)),
        lambda image: image.crop((8, 8, *image.size)),
    ],
)
def test_a_disguised_copy_is_found_among_real_slides_and_nothing_else_is(fields, tmp_path, disguise):
    images = [Image.open(path) for path in fields]

    found = near_duplicates([fingerprint_of(image, tmp_path) for image in [*images, *map(disguise, images[:5])]])

    assert found == [(number, 120 + number) for number in range(5)]


def test_slides_with_the_same_outline_are_not_copies(tmp_path):
    assert (
        near_duplicates([fingerprint_of(Image.fromarray(phantom_pixels(seed)), tmp_path) for seed in range(30)]) == []
    )


def test_copies_within_a_patient_are_counted_apart(fields, tmp_path):
    first, second = (fingerprint_of(Image.open(path), tmp_path) for path in fields[:2])
    slides = pd.DataFrame(
        {"slide": list("abcde"), "patient": list("ppqqr"), "fingerprint": [first, first, second, second, second]}
    )

    copies = find_copies(slides)

    assert (copies.across_patients, copies.within_patients) == ([("c", "e")], 2)


def test_copies_are_found_across_blocks_and_the_same_slides_are_searched_once(tmp_path, monkeypatch):
    monkeypatch.setattr("histoaudit.statistics.duplicates.BLOCK_SLIDES", 4)
    pictures = list(np.random.default_rng(0).integers(0, 200, (10, 96, 96), np.uint8))
    slides = pd.DataFrame({"fingerprint": [each.tobytes() for each in (*pictures, pictures[5].T, pictures[0])]})
    store = Store(FolderBlobs(tmp_path), "local")

    assert _alike_slides(store, slides[::-1]) == [(0, 11), (1, 6)]
    assert _alike_slides(store, slides) == [(0, 11), (5, 10)]
    monkeypatch.delattr("histoaudit.statistics.servicer.alike_pairs")
    assert _alike_slides(store, slides.assign(task="another")) == [(0, 11), (5, 10)]
