"""The quick ways to a tile's pixels give what the plain ones do."""

import itertools

import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histoaudit.core.errors import SlideError
from histoaudit.imaging import leftovers
from histoaudit.imaging.resizing import resized
from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.files import write_svs
from histoaudit.tiling import shares
from histoaudit.tiling.grid import Grid
from tests.support.needs import shared
from tests.support.slides import edited, skin, write_aperio


@pytest.mark.parametrize(("room_tiles", "decoded_once"), [(100, True), (0, False)])
def test_neighbouring_regions_decode_a_stored_tile_once_while_there_is_room(
    room_tiles, decoded_once, tmp_path, monkeypatch
):
    write_svs(path := tmp_path / "a.svs", skin(800, 800), 0.5)
    decode, calls = simplejpeg.decode_jpeg, []
    with open_slide(path) as slide:
        whole, stored = slide.read(0, 0, 0, 800, 800), slide.stored_tiles(0)
    monkeypatch.setattr(leftovers, "MAX_BYTES", room_tiles * 240**2 * 3)
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *given, **named: calls.append(1) or decode(*given, **named))

    with open_slide(path) as slide:
        for y, x in itertools.product(range(0, 800, 100), repeat=2):
            np.testing.assert_array_equal(slide.read(x, y, 0, 100, 100), whole[y : y + 100, x : x + 100])

    assert (len(calls) == len(stored)) == decoded_once


@given(st.integers(0, 10_000), st.integers(1, 70), st.integers(1, 4))
def test_a_whole_factor_is_reduced_as_pillow_does(seed, size_px, factor):
    side = size_px * factor
    square = np.random.default_rng(seed).integers(256, size=(side, side + 5, 3), dtype=np.uint8)[:, :side]

    np.testing.assert_array_equal(resized(square, size_px), Image.fromarray(square).reduce(factor))


@given(st.integers(0, 10_000), st.integers(1, 40), st.integers(1, 40), st.sampled_from([64, 512, 4096]))
def test_shares_hold_each_place_once_and_little_to_read(seed, columns, rows, side_px):
    rng = np.random.default_rng(seed)
    glass = rng.random((rows, columns)) < rng.random()

    found = list(shares.shares(Grid(0.5, side_px, columns, rows, 0, 1.0), glass))

    places = [(run.row, column, run.is_glass) for share in found for run in share for column in run.columns]
    assert sorted(places) == [(*place, is_glass) for place, is_glass in np.ndenumerate(glass)]
    to_read = [sum(len(run.columns) for run in share if not run.is_glass) * side_px**2 for share in found]
    assert max(to_read) < shares.SHARE_PIXELS + side_px * max(side_px, shares.BLOCK_SIDE_PX)


@pytest.mark.parametrize("seed", range(12))
def test_a_changed_jpeg2000_tile_is_read_or_refused_as_openslide_does(seed, tmp_path):
    path, rng = tmp_path / "a.svs", np.random.default_rng(seed)
    path.write_bytes(shared("slides/TCGA-5P-A9K0-01Z-00-DX1_2.svs").read_bytes())
    with tifffile.TiffFile(path) as tiff, edited(path) as data:
        start = tiff.pages.first.dataoffsets[0] + rng.integers(200 if seed % 2 else 5000)
        data[start : start + 4] = rng.bytes(4)

    with open_slide(path) as ours, openslide.OpenSlide(path) as oracle:
        try:
            expected = oracle.read_region((0, 0), 0, (240, 240)).convert("RGB")
        except openslide.OpenSlideError:
            with pytest.raises(SlideError, match="cannot be read"):
                ours.read(0, 0, 0, 240, 240)
        else:
            np.testing.assert_array_equal(ours.read(0, 0, 0, 240, 240), expected)


def test_a_jpeg2000_tile_that_claims_to_be_huge_is_not_decoded(tmp_path):
    path = write_aperio(tmp_path / "a.svs", [skin(128, 128)], compression="aperio_jp2000_rgb")
    with tifffile.TiffFile(path) as tiff, edited(path) as data:
        start = tiff.pages.first.dataoffsets[0]
        data[start + 8 : start + 16] = (50_000).to_bytes(4) * 2

    with open_slide(path) as slide, pytest.raises(SlideError, match="larger than its header says"):
        slide.read(0, 0, 0, 128, 128)
