"""Regions for microdissection, and the pyramid that their picture and the viewer are drawn from."""

import itertools
import json

import numpy as np
import openslide
import pandas as pd
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from histoaudit.api import InputError, propose_regions, tile_slides
from histoaudit.imaging import pyramid
from histoaudit.imaging.slides import open_slide
from histoaudit.report.cutting_map import REGION_RGB
from histoaudit.study.cohort import REGION_COLUMNS, SLIDE_COLUMNS, regions_from, slides_from
from histoaudit.study.file_names import distinct_names
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.tables import read_table
from histoaudit.tiling.dissection import choose_regions
from histoaudit.tiling.grid import plan_grid
from tests.support.needs import histoaudit, shared
from tests.support.tissue_study import SCANNED, SCANNED_OUTLINE, write_outline

TWO_LEVELS = "TCGA-CR-7395-01A-01-TS1.svs"  # it states no pixel size
SMALL = {"side_um": 100, "size_px": 64}
WHOLE = [(0, 0), (9000, 0), (9000, 9000), (0, 9000)]
LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="1000000" sizeY="1000000"><image><device model="test" version="1"/><pixels sizeX="512" sizeY="512">
<dimension sizeX="512" sizeY="512" r="0" ifd="0"/></pixels>
<view sizeX="256000" sizeY="256000" offsetX="320000" offsetY="160000"/><scanSettings>
<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image></collection></scn>"""


def slide_table(folder, *rows):
    table = pd.DataFrame(rows, columns=["slide", "annotation", "mpp"])
    table.assign(patient=[f"p{number}" for number in table.index]).to_csv(folder / "slides.csv", index=False)
    return folder / "slides.csv"


@pytest.fixture
def scanned(tmp_path):
    return shared(f"slides/{SCANNED}"), write_outline(tmp_path / "a.xml", SCANNED_OUTLINE), None


@pytest.fixture(scope="module")
def skin():
    with open_slide(shared(f"slides/{SCANNED}")) as slide:
        yield slide


def test_the_command_writes_a_table_that_a_study_reads_with_geojson_and_a_picture(scanned, tmp_path):
    slides, out = slide_table(tmp_path, scanned), tmp_path / "cut"

    done = histoaudit("regions", slides, "--out", out, "--side-um", 100, "--size-px", 64, "--count", 6)

    assert (done.returncode, "6 regions on 1 slides" in done.stdout) == (0, True), done.stderr
    table = regions_from(
        read_table(out / "regions.csv", REGION_COLUMNS), slides_from(read_table(slides, SLIDE_COLUMNS))
    )
    assert set(table["width"]) == set(table["height"]) == {round(100 / 0.499)}
    boxes = dict(zip(table["column:region"], tile_boxes(table["x"], table["y"], 200), strict=True))
    features = json.loads((out / "CMU-1-Small-Region.geojson").read_text())["features"]
    assert {each["properties"]["name"]: shapely.geometry.shape(each["geometry"]) for each in features} == boxes
    picture, scale = np.asarray(Image.open(out / table["column:picture"][0])), 2400 / 2967
    edges = picture[((table["y"] + 100) * scale).astype(int), (table["x"] * scale + 2).astype(int)]
    np.testing.assert_allclose(edges, [REGION_RGB] * 6, atol=25)


def test_each_region_holds_the_tiles_that_tiling_keeps_and_avoids_glass(scanned, tmp_path):
    slides = slide_table(tmp_path, (scanned[0], write_outline(tmp_path / "all.xml", WHOLE), None))
    (tiled,) = tile_slides([scanned[0]], tmp_path, size_px=64, stain="none")
    tiles = pd.read_parquet(tiled.table)

    proposed = propose_regions(slides, tmp_path / "cut", count=500, **SMALL)

    table, kept = proposed.table, tile_boxes(tiles["x"], tiles["y"], 64)
    held = [shapely.covers(box, kept).sum() for box in tile_boxes(table["x"], table["y"], 200)]
    assert table["tissue_tiles"].tolist() == held
    assert (min(held), max(held)) == (5, 9)
    assert list(proposed.shortfalls.values()) == [
        f"has {len(table)} of 500 regions; no further one fits inside 'Tumor'."
    ]


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.integers(33, 250), st.integers(1, 40))
def test_regions_lie_apart_inside_the_tumour_and_more_of_them_keep_the_first(skin, seed, side_um, count):
    tumour = shapely.Polygon(SCANNED_OUTLINE).difference(shapely.Point(1200, 1900).buffer(90))
    grid = plan_grid(skin, 0.499, 64, 0.5)

    regions = choose_regions(skin, grid, tumour, side_um, count, seed)

    boxes = [tile_boxes(each.x_level0, each.y_level0, each.side_level0_px).item() for each in regions]
    assert 1 <= len(regions) <= count
    assert all(map(tumour.covers, boxes))
    assert not any(a.intersection(b).area for a, b in itertools.combinations(boxes, 2))
    assert choose_regions(skin, grid, tumour, side_um, count + 3, seed)[: len(regions)] == regions


def test_only_the_seed_moves_a_slides_regions_and_other_slides_are_listed(scanned, tmp_path):
    field, no_mpp = next(shared("breast/images").iterdir()), shared(f"slides/{TWO_LEVELS}")
    places = []
    for name, seed, others in (("a", 0, []), ("b", 1, []), ("c", 0, [(field, None, 0.5), (no_mpp, scanned[1], None)])):
        proposed = propose_regions(
            slide_table(tmp_path, *others, scanned), tmp_path / name, count=5, seed=seed, **SMALL
        )
        places.append(proposed.table[["x", "y"]].to_numpy().tolist())

    assert places[0] == places[2] != places[1]
    assert proposed.shortfalls[str(field)] == "has no outline of 'Tumor'."
    assert "states no pixel size" in proposed.shortfalls[str(no_mpp)]


def test_geojson_counts_from_the_scanned_area_as_qupath_does(skin, tmp_path):
    slide, pixels = tmp_path / "=leica.scn", skin.read(1000, 1900, 0, 512, 512)
    tifffile.imwrite(slide, pixels, bigtiff=True, tile=(256, 256), description=LEICA, metadata=None)
    slides = slide_table(tmp_path, (slide, write_outline(tmp_path / "all.xml", WHOLE), 0.5))

    (region,) = propose_regions(slides, tmp_path, count=1, **SMALL).table.itertuples()

    (feature,) = json.loads((tmp_path / "_leica.geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).bounds[:2] == (region.x - 640, region.y - 320)
    assert pd.read_csv(tmp_path / "regions.csv")["slide"][0] == "./=leica.scn"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "no region of 1000 um fits on any slide"),
        ({"side_um": 100}, "tiles larger than the regions"),
        ({"within": "Stroma"}, "outlines of 'Tumor'"),
        ({"count": 0}, "count"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(scanned, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        propose_regions(slide_table(tmp_path, scanned), tmp_path / "cut", **options)

    assert not list(tmp_path.glob("cut/*"))


def test_a_table_that_may_hold_results_is_never_replaced(scanned, tmp_path):
    (tmp_path / "regions.csv").write_text("results")

    with pytest.raises(InputError, match="exists already"):
        propose_regions(slide_table(tmp_path, scanned), tmp_path, **SMALL)

    assert (tmp_path / "regions.csv").read_text() == "results"


@pytest.mark.parametrize(
    ("name", "level", "max_side_px"),
    [(SCANNED, 0, 300), (SCANNED, 0, 1500), (TWO_LEVELS, 1, 300), (TWO_LEVELS, 1, 1200)],
)
def test_an_overview_matches_openslide_and_reads_a_bounded_area(name, level, max_side_px, monkeypatch):
    with openslide.OpenSlide(shared(f"slides/{name}")) as reference, open_slide(shared(f"slides/{name}")) as slide:
        sizes, read = [], slide.read
        monkeypatch.setattr(slide, "read", lambda *place: sizes.extend(place[3:]) or read(*place))

        image, reduction = pyramid.Pyramid(slide).overview(max_side_px)

        expected = reference.read_region((0, 0), level, reference.level_dimensions[level]).convert("RGB")
    expected = expected.resize(image.size, Image.Resampling.BOX) if level else expected.reduce(reduction)
    assert image.size == (-(-slide.width_px // reduction), -(-slide.height_px // reduction))
    assert np.abs(np.asarray(image, float) - np.asarray(expected)).mean() < 4
    assert max(sizes) <= pyramid.MAX_READ_PX


@given(st.lists(st.text("aA./\\-2 \0:é", max_size=5) | st.just("é" * 300), max_size=8))
def test_file_names_are_distinct_and_stay_in_their_folder(texts):
    names = distinct_names(texts)

    assert len({name.casefold() for name in names}) == len(texts)
    assert not [name for name in names if name[0] in ".-" or set(name) & set("/\\\0:") or len(name.encode()) > 125]
