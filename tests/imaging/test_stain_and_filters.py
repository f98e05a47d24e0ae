import numpy as np
import openslide
import pytest
import torchstain
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from skimage.exposure import is_low_contrast

from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.imaging import filters, macenko, quantiles
from histoaudit.imaging.reference import to_stains
from tests.support.needs import shared
from tests.support.slides import skin

TARGET = to_stains(DEFAULT_REFERENCE)


@pytest.fixture(scope="module")
def real_tiles():
    with openslide.OpenSlide(shared("slides/CMU-1-Small-Region.svs")) as slide:
        corners = [(x, y) for x in range(0, 1700, 512) for y in range(0, 2400, 512)]
        tiles = [np.array(slide.read_region(corner, 0, (512, 512)).convert("RGB")) for corner in corners]
    tiles += [np.array(Image.open(path))[:112, :112] for path in sorted(shared("breast/images").iterdir())]
    return [tile for tile in tiles if not filters.rejection(tile)]


def test_macenko_is_within_one_grey_level_of_torchstain(real_tiles):
    oracle = torchstain.normalizers.MacenkoNormalizer(backend="numpy")

    worst = [
        np.abs(macenko.normalise(tile, TARGET).astype(int) - oracle.normalize(tile, stains=False)[0]).max()
        for tile in real_tiles
    ]

    assert len(worst) > 100
    assert max(worst) <= 1


def test_a_fitted_reference_matches_torchstain(real_tiles):
    oracle = torchstain.normalizers.MacenkoNormalizer(backend="numpy")
    oracle.fit(real_tiles[-1])

    ours = macenko.normalise(real_tiles[0], macenko.fit(real_tiles[-1]))

    assert np.abs(ours.astype(int) - oracle.normalize(real_tiles[0], stains=False)[0]).max() <= 1


@given(st.integers(0, 1000))
def test_known_stain_vectors_are_recovered_in_order(seed):
    rng = np.random.default_rng(seed)
    stains = np.array([[0.65, 0.70, 0.29], [0.25, 0.88, 0.40]]) + rng.uniform(-0.04, 0.04, (2, 3))
    stains /= np.linalg.norm(stains, axis=1, keepdims=True)
    amounts = rng.uniform(0.8, 1.5, (64, 64, 2)) * (rng.random((64, 64, 2)) < 0.6)

    fitted = macenko.fit((240 * np.exp(-amounts @ stains) - 1).round().astype(np.uint8))

    np.testing.assert_allclose(fitted.directions.T, stains, atol=0.02)


@pytest.mark.parametrize(("level", "reason"), [(255, "no_stain"), (0, "stain_fit_failed"), (120, "stain_fit_failed")])
def test_a_flat_tile_cannot_be_normalised(level, reason):
    with pytest.raises(macenko.StainFitError, match=reason):
        macenko.normalise(np.full((64, 64, 3), level, np.uint8), TARGET)


@pytest.mark.filterwarnings("error")
@given(arrays(np.uint8, (16, 16, 3)))
def test_any_pixels_give_a_tile_or_a_reason(tile):
    try:
        outcome = macenko.normalise(tile, TARGET).shape
    except macenko.StainFitError as error:
        outcome = str(error)
    assert outcome in (tile.shape, "no_stain", "stain_fit_failed")


@given(st.integers(0, 10_000), st.integers(150, 240), st.integers(1, 40))
def test_the_filters_agree_with_pillow_and_scikit_image(seed, level, spread):
    tile = np.random.default_rng(seed).normal(level, spread / 2, (50, 50, 3)).clip(0, 255).astype(np.uint8)
    grey = np.asarray(Image.fromarray(tile).convert("L"))

    expected = "background" if (grey >= 220).mean() > 0.5 else "low_contrast" if is_low_contrast(grey) else None

    assert filters.rejection(tile) == expected
    assert (filters.tissue_mask(tile) == (grey < 220)).all()


def test_exactly_half_background_is_kept():
    tile = np.zeros((16, 16, 3), np.uint8)
    tile[:8] = 220
    assert filters.rejection(tile) is None
    tile[8, 0] = 220
    assert filters.rejection(tile) == "background"


@pytest.mark.parametrize("noise_levels", [0, 1, 2])
def test_one_stain_with_noise_is_not_stretched_into_two(noise_levels):
    rng = np.random.default_rng(0)
    eosin = 240 * np.exp(-rng.uniform(0.3, 1, (128, 128, 1)) * TARGET.directions[:, 1])

    with pytest.raises(macenko.StainFitError, match="stain_fit_failed"):
        macenko.fit(rng.normal(eosin, noise_levels).round().astype(np.uint8))


def test_a_tile_with_no_background_at_all_is_kept_whole():
    tile = np.minimum(skin(), 219)

    assert filters.rejection(tile) is None
    assert filters.tissue_mask(tile).all()


@given(st.integers(0, 10_000), st.integers(2, 40_000), st.sampled_from(["spread", "ties", "peaks in the sample"]))
def test_a_quantile_by_counting_equals_numpys(seed, size, kind):
    values = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    if kind == "ties":
        values = values.round()
    elif kind == "peaks in the sample":
        values[:: quantiles.SAMPLE_STRIDE] += 100

    assert quantiles.from_top(values, 0.01 * (size - 1)) == pytest.approx(np.quantile(values.astype(float), 0.99))


@given(st.integers(0, 10_000))
def test_restaining_any_colour_is_the_exact_formula_rounded_down(seed):
    rng = np.random.default_rng(seed)
    tile = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
    source = macenko.Stains(TARGET.directions + rng.uniform(-0.1, 0.1, (3, 2)), rng.uniform(0.05, 3, 2))
    amounts = -np.log((tile + 1.0) / 240) @ np.linalg.pinv(source.directions).T
    density = amounts * (TARGET.max_concentration / source.max_concentration) @ TARGET.directions.T

    below = np.minimum(240 * np.exp(-density.clip(-1)), 255) - macenko.restained(tile, source, TARGET)

    assert -0.05 < below.min() <= below.max() < 1.05
