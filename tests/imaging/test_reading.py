"""The quick ways to a tile's pixels give what the plain ones do."""

import itertools

import numpy as np
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histoaudit.imaging import leftovers
from histoaudit.imaging.resizing import resized
from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.files import write_svs
from histoaudit.tiling import shares
from histoaudit.tiling.grid import Grid
from tests.support.slides import skin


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
