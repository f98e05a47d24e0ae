"""Glass is skipped by looking at a coarse level, and that changes no tile."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile

from histoaudit.core.errors import SlideError
from histoaudit.core.recipes import TileRecipe
from histoaudit.imaging.slides import open_slide
from histoaudit.tiling import cutting, glass
from histoaudit.tiling.grid import plan_grid
from histoaudit.tiling.survey import SlideSurvey
from tests.support.slides import edited, reduced, skin, write_aperio, write_ome

SIDE_PX = 2048
RECIPE = TileRecipe(size_px=64, stain="none")


@pytest.fixture(autouse=True)
def small_slides_count_as_large(monkeypatch):
    monkeypatch.setattr(glass, "MIN_SLIDE_PIXELS", 0)


def on_glass(level, seed=0):
    """Real tissue, pale copies of it off the grid, a pen stroke and the palest tile that the filter keeps."""
    rng = np.random.default_rng(seed)
    pixels = (level + rng.integers(-1, 2, (SIDE_PX, SIDE_PX, 1))).clip(0, 255).astype(np.uint8).repeat(3, 2)
    for strength in (1, 0.5, 0.3, 0.2, 0.15, 0.1):
        x, y = rng.integers(SIDE_PX - 300, size=2)
        pixels[y : y + 170, x : x + 170] = (level * (1 - strength * (1 - skin(170, 170) / 255))).astype(np.uint8)
    pixels[1990:2014, 100:600] = 205, 240, 230
    pixels[-64::2, -64:] = 219
    return pixels


def cut(path, slide_mpp=0.5):
    """The tiles, the slide's measures, and the share of level 0 that was read."""
    with open_slide(path) as slide, ThreadPoolExecutor(1) as pool:
        read, areas = slide.read_unblended, []
        slide.read_unblended = lambda *place: areas.append(place[3] * place[4] * (place[2] == 0)) or read(*place)
        grid = plan_grid(slide, slide_mpp, 64, 0.5)
        tiles = list(cutting.Cutter(slide, grid, RECIPE, for_audit=True).tiles(pool, 1))
        measures = SlideSurvey([tile.survey for tile in tiles]).measures(slide, grid, RECIPE)
    return [(t.x_level0, t.y_level0, t.status, t.image) for t in tiles], measures, sum(areas) / SIDE_PX**2


@pytest.mark.parametrize("level", [228, 234, 243, 255])
def test_skipping_glass_changes_no_tile_and_no_measure(level, tmp_path):
    pixels = on_glass(level, seed=level)

    tiles, measures, share_read = cut(write_aperio(tmp_path / "a.svs", [pixels, reduced(pixels, 8)], compression=None))

    expected, expected_measures, all_read = cut(write_aperio(tmp_path / "flat.svs", [pixels], compression=None))
    assert (tiles, measures) == (expected, expected_measures)
    assert (tiles[-1][2], measures["ink"]) == ("kept" if level > 231 else "low_contrast", "inked")
    assert share_read < 0.25 < all_read


def test_skipping_glass_changes_no_tile_that_starts_between_the_pixels_of_its_level(tmp_path):
    pixels = on_glass(243)
    levels = [pixels, reduced(pixels, 2)[:-1, :-1], reduced(pixels, 16)]

    tiles, _, _ = cut(write_aperio(tmp_path / "a.svs", levels, compression=None), slide_mpp=0.25)

    expected, _, _ = cut(write_aperio(tmp_path / "b.svs", levels[:2], compression=None), slide_mpp=0.25)
    assert tiles == expected
    assert any(image for *_, image in tiles)


def test_a_level_that_was_cropped_to_whole_pixels_is_read_from_the_nearest_one(tmp_path):
    """As scanners write it. Its downsample is then a little over 8, and each tile starts just short of a pixel."""
    pixels = np.random.default_rng(0).integers(0, 256, (259, 259, 3), np.uint8)
    coarse = reduced(pixels[:256, :256], 8)

    with open_slide(write_aperio(tmp_path / "a.svs", [pixels, coarse], compression=None)) as slide:
        np.testing.assert_array_equal(slide.read_unblended(64, 192, 1, 8, 8), coarse[24:32, 8:16])


@pytest.mark.parametrize("lost", ["everything", "one tile's tissue"])
def test_a_coarse_level_that_lacks_tissue_is_not_believed(lost, tmp_path):
    pixels = np.full((SIDE_PX, SIDE_PX, 3), 243, np.uint8)
    pixels[:128, :128] = skin(128, 128)
    coarse = reduced(pixels, 8) if lost != "everything" else np.full((256, 256, 3), 255, np.uint8)
    pixels[1024:1152, 1536:1664] = skin(128, 128)

    tiles, _, _ = cut(write_aperio(tmp_path / "a.svs", [pixels, coarse]))

    assert [status for _, _, status, _ in tiles].count("kept") == 8


@pytest.mark.parametrize("level", [0, 1])
def test_damaged_tissue_is_refused_on_either_level(level, tmp_path):
    pixels = np.full((SIDE_PX, SIDE_PX, 3), 243, np.uint8)
    pixels[:128, :128] = skin(128, 128)
    path = write_ome(tmp_path / "a.ome.tif", pixels, (8,), compression="jpeg")
    assert cut(path)[2] < 0.1
    with tifffile.TiffFile(path) as tiff, edited(path) as data:
        page = tiff.series[0].levels[level].keyframe
        data[page.dataoffsets[0] : page.dataoffsets[0] + page.databytecounts[0]] = bytes(page.databytecounts[0])

    with pytest.raises(SlideError, match="cannot be read"):
        cut(path)
