import io

import numpy as np
import openslide
import pandas as pd
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from histoaudit.api import InputError, tile_slides
from histoaudit.imaging import macenko
from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.files import write_svs
from histoaudit.study.annotations import read_outlines
from tests.support.cohorts import phantom_pixels
from tests.support.needs import histoaudit, shared

EXACT = {"stain": "none", "encoding": "png"}


def tiles_in(table):
    rows = pd.read_parquet(table).itertuples()
    return {(row.x, row.y): np.asarray(Image.open(io.BytesIO(row.image))) for row in rows}


def from_openslide(slide, corner, size, level=0):
    region = slide.read_region(corner, level, size)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", size, "white"), region).convert("RGB"))


def test_the_command_gives_openslides_pixels_and_the_papers_tiles(tmp_path):
    path = shared("slides/CMU-1-Small-Region.svs")

    done = histoaudit("tile", path, "--out", tmp_path, "--stain", "none", "--encoding", "png")

    assert done.returncode == 0, done.stderr
    slide = openslide.OpenSlide(path)
    grid = {(x, y): from_openslide(slide, (x, y), (512, 512)) for x in range(0, 1709, 512) for y in range(0, 2456, 512)}
    tissue = {at for at, tile in grid.items() if (np.asarray(Image.fromarray(tile).convert("L")) >= 220).mean() <= 0.5}
    tiles = tiles_in(tmp_path / "CMU-1-Small-Region.parquet")
    assert set(tiles) == tissue != set()
    assert all((tile == grid[at]).all() for at, tile in tiles.items())
    assert set(pd.read_parquet(tmp_path / "CMU-1-Small-Region.parquet")["label"]) == {""}


@pytest.fixture(scope="module", params=["real", "rgb", "ycbcr", "jpeg2000"])
def slide_path(request, tmp_path_factory):
    if request.param in ("real", "jpeg2000"):
        return shared(
            "slides/" + ("CMU-1-Small-Region.svs" if request.param == "real" else "TCGA-5P-A9K0-01Z-00-DX1_1.svs")
        )
    path, pixels = tmp_path_factory.mktemp("slides") / "slide.svs", np.tile(phantom_pixels(), (3, 2, 1))
    if request.param == "rgb":
        write_svs(path, pixels, 0.5)
    else:
        options = {"tile": (256, 256), "compression": "jpeg", "description": "Aperio x|MPP = 0.5", "metadata": None}
        tifffile.imwrite(path, pixels, **options)
    return path


@given(st.integers(0, 200), st.integers(0, 200), st.integers(1, 600), st.integers(1, 600), st.booleans())
def test_any_region_equals_openslides(slide_path, x, y, width, height, coarsest):
    with open_slide(slide_path) as ours, openslide.OpenSlide(slide_path) as oracle:
        level = oracle.level_count - 1 if coarsest else 0
        expected = from_openslide(oracle, (4 * x, 4 * y), (width, height), level)
        np.testing.assert_array_equal(ours.read(4 * x, 4 * y, level, width, height), expected)


def test_tiles_are_whole_across_the_blocks_that_are_read_at_once(tmp_path):
    pixels = np.tile(phantom_pixels()[80:180, 80:280], (33, 17, 1))
    Image.fromarray(pixels).save(tmp_path / "wide.bmp")

    (tiled,) = tile_slides([tmp_path / "wide.bmp"], tmp_path, size_px=250, slide_mpp=0.5, **EXACT)

    tiles = tiles_in(tiled.table)
    assert len(tiles) == 13 * 13
    assert all((tile == pixels[y : y + 250, x : x + 250]).all() for (x, y), tile in tiles.items())


@pytest.mark.parametrize(("slide_mpp", "side_px"), [(0.5, 32), (0.495, 32), (0.252, 64), (0.2325, 69), (0.125, 128)])
def test_a_tile_covers_the_same_microns_on_any_scanner(tmp_path, slide_mpp, side_px):
    write_svs(tmp_path / "s.svs", np.tile(phantom_pixels()[64:192, 64:320], (3, 2, 1)), slide_mpp)

    (tiled,) = tile_slides([tmp_path / "s.svs"], tmp_path, size_px=32, **EXACT)

    tiles, oracle = tiles_in(tiled.table), openslide.OpenSlide(tmp_path / "s.svs")
    assert {x for x, _ in tiles} == set(range(0, 512 - side_px + 1, side_px))
    for corner, tile in tiles.items():
        full = Image.fromarray(from_openslide(oracle, corner, (side_px, side_px)))
        assert np.abs(tile - np.asarray(full.resize((32, 32), Image.Resampling.BOX), float)).mean() < 5


def test_transparent_pixels_are_background_not_black_tissue(tmp_path):
    pixels = np.dstack([phantom_pixels()[64:192, 64:192], np.full((128, 128), 255, np.uint8)])
    pixels[:64] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")

    (tiled,) = tile_slides([tmp_path / "a.png"], tmp_path, size_px=64, slide_mpp=0.5)

    assert tiled.tiles_by_status == {"kept": 2, "background": 2}


def test_the_users_reference_decides_the_colours(tmp_path):
    reference = sorted(shared("breast/images").iterdir())[0]
    Image.fromarray(tile := phantom_pixels()[64:192, 64:192]).save(tmp_path / "a.png")

    (tiled,) = tile_slides(
        [tmp_path / "a.png"], tmp_path, size_px=128, slide_mpp=0.5, encoding="png", reference=reference
    )

    expected = macenko.normalise(tile, macenko.fit(np.array(Image.open(reference))))
    assert np.abs(tiles_in(tiled.table)[0, 0].astype(int) - expected).max() <= 1


def test_a_whole_slide_serves_as_a_reference(tmp_path):
    path = shared("slides/CMU-1-Small-Region.svs")

    def error(**options):
        tiles = tiles_in(tile_slides([path], tmp_path, encoding="png", **options)[0].table)
        slide = openslide.OpenSlide(path)
        return np.mean([np.abs(tile.astype(int) - from_openslide(slide, at, (512, 512))) for at, tile in tiles.items()])

    assert error(reference=path) < error()


def test_labels_follow_a_real_outline(tmp_path):
    outline = shared("annotations/imagescope/CMU-1-Small-Region.xml")

    (tiled,) = tile_slides([shared("slides/CMU-1-Small-Region.svs")], tmp_path, size_px=128, annotation=outline)

    area = read_outlines(outline).areas["Layer 1"]
    table = pd.read_parquet(tiled.table)
    covered = [
        area.intersection(shapely.box(row.x, row.y, row.x + 128, row.y + 128)).area / 128**2
        for row in table.itertuples()
    ]
    expected = ["Layer 1" if share > 1 - 1e-9 else "boundary" if share else "outside" for share in covered]
    assert table["label"].tolist() == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("TCGA-CR-7395-01A-01-TS1.svs", "no_pixel_size"),
        ("boxes.tiff", "bad_pixel_size"),
        ("small.svs", "no_tiles"),
        ("dicom_camelyon_jpeg/camelyon_jpeg.dcm", "too_coarse"),
        ("index.csv", "unreadable_slide"),
    ],
)
def test_an_unusable_slide_is_named_with_its_cause(tmp_path, name, reason):
    with pytest.raises(InputError, match=name) as refused:
        tile_slides([shared(f"slides/{name}")], tmp_path)

    assert refused.value.reason == reason
    assert not list(tmp_path.iterdir())


def test_a_cut_off_slide_is_refused_and_the_others_are_written(tmp_path):
    for name in ("bad", "good"):
        write_svs(tmp_path / f"{name}.svs", phantom_pixels(), 0.5, levels=1)
    (tmp_path / "bad.svs").write_bytes((tmp_path / "bad.svs").read_bytes()[:-20_000])

    done = histoaudit("tile", tmp_path / "bad.svs", tmp_path / "good.svs", "--out", tmp_path / "out", "--size-px", 64)

    assert (done.returncode, "bad.svs" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["good.parquet"]


@pytest.mark.parametrize("seed", range(8))
def test_a_damaged_tile_is_refused_whenever_openslide_refuses_it(tmp_path, seed):
    data = bytearray(shared("slides/CMU-1-Small-Region.svs").read_bytes())
    start = np.random.default_rng(seed).integers(100_000, 1_000_000)
    data[start : start + 512] = bytes(512)
    (tmp_path / "a.svs").write_bytes(data)

    def pixels(read, refusal):
        try:
            return read().tobytes()
        except refusal:
            return None

    with open_slide(tmp_path / "a.svs") as ours, openslide.OpenSlide(tmp_path / "a.svs") as oracle:
        expected = pixels(lambda: from_openslide(oracle, (0, 0), (2220, 2967)), openslide.OpenSlideError)
        assert pixels(lambda: ours.read(0, 0, 0, 2220, 2967), InputError) == expected


def test_two_slides_never_share_an_output_file(tmp_path):
    for name in ("a.png", "a.jpg"):
        Image.fromarray(phantom_pixels()).save(tmp_path / name)

    with pytest.raises(InputError, match="both be written"):
        tile_slides([tmp_path / "a.png", tmp_path / "a.jpg"], tmp_path, slide_mpp=0.5, size_px=64)
