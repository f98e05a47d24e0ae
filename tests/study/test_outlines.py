import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.phantom.files import write_imagescope
from histoaudit.study.annotations import read_outlines
from histoaudit.study.classes import NEGATIVE, OUT_OF_SCOPE, POSITIVE, UNLABELLED
from histoaudit.study.labels import SlideTiles
from histoaudit.study.outlines import Outlines, tile_boxes
from histoaudit.study.spec import TaskSpec
from tests.support.drawings import square
from tests.support.needs import shared

ROW_OF_TILES = tile_boxes(np.arange(5) * 10, np.zeros(5), 10)


@pytest.mark.parametrize(
    ("name", "outline_class", "area_px"),
    [
        ("CMU-1-Small-Region.xml", "Layer 1", 460627.5),
        ("TCGA-EJ-5518-01Z-00-DX1.xml", "CaP", 670146293.7),
        ("holes_four_layers.xml", "Layer 39256", 35.594e6 / 0.252**2),
        ("two_layers_text_labels.xml", "airspace enlargment", 88561385.5),
        ("rectangles.xml", "Layer 1", 127651877.1),
    ],
)
def test_areas_match_imagescopes_own(name, outline_class, area_px):
    outlines = read_outlines(shared(f"annotations/imagescope/{name}"))
    assert outlines.areas[outline_class].area == pytest.approx(area_px, rel=1e-4)


def test_ellipses_are_not_read_as_polygons_and_algorithm_layers_not_at_all():
    ellipses = read_outlines(shared("annotations/imagescope/ellipses_excerpt.xml"))
    layers = read_outlines(shared("annotations/imagescope/holes_four_layers.xml"))

    assert ellipses.areas["Mitosis"].area == pytest.approx(1550.4 + 1121.5, rel=1e-3)
    assert list(layers.areas) == ["Layer 39256", "Layer 39963"]


def test_two_corners_make_a_rectangle_and_arrows_rulers_and_pins_have_no_area(tmp_path):
    corners = '<Vertex X="10" Y="10"/><Vertex X="30" Y="50"/>'
    shapes = {1: corners} | dict.fromkeys((3, 4, 5), corners + '<Vertex X="900" Y="0"/>')
    regions = "".join(f'<Region Type="{kind}"><Vertices>{each}</Vertices></Region>' for kind, each in shapes.items())
    (tmp_path / "a.xml").write_text(
        f'<Annotations><Annotation Id="1"><Regions>{regions}</Regions></Annotation></Annotations>'
    )

    outlines = read_outlines(tmp_path / "a.xml")

    assert (outlines.areas["Layer 1"].area, outlines.without_area) == (20 * 40, 3)


def test_a_hole_is_removed_an_island_in_it_stays_and_a_bow_tie_is_repaired(tmp_path):
    bow_tie = np.array([[200, 0], [220, 20], [220, 0], [200, 20]], float)
    write_imagescope(
        tmp_path / "a.xml", {"Tumor": ([square(0, 0, 100), square(40, 40, 10), bow_tie], [square(20, 20, 50)])}, 0.5
    )

    outlines = read_outlines(tmp_path / "a.xml")

    assert (outlines.areas["Tumor"].area, outlines.repaired) == (100**2 - 50**2 + 10**2 + 200, 1)


@given(*[st.integers(0, 30)] * 2, *[st.integers(1, 30)] * 2)
def test_tile_classes_agree_with_a_pixel_mask(x, y, width, height):
    mask = np.zeros((60, 60), bool)
    mask[y : y + height, x : x + width] = True
    tops, lefts = np.indices((12, 12)).reshape(2, -1) * 5

    classes = Outlines({"T": shapely.box(x, y, x + width, y + height)}).classes(tile_boxes(lefts, tops, 5))

    windows = [mask[top : top + 5, left : left + 5] for top, left in zip(tops, lefts, strict=True)]
    assert classes.tolist() == ["T" if each.all() else "boundary" if each.any() else "outside" for each in windows]


def labels(task, areas=None, regions=None, row=None):
    outlines = None if areas is None else Outlines({name: shapely.box(a, 0, b, 10) for name, (a, b) in areas.items()})
    return SlideTiles(row or {}, ROW_OF_TILES, outlines, regions).labels(TaskSpec.model_validate(task)).tolist()


def test_only_tiles_wholly_inside_or_outside_have_a_label():
    task = {"label": {"from": "annotation", "positive": "tumor"}}

    assert labels(task, {"Tumor": (0, 15)}) == [POSITIVE, UNLABELLED, NEGATIVE, NEGATIVE, NEGATIVE]
    assert labels(task, {"Tumor": (0, 10), "Tumour?": (30, 40)}) == [POSITIVE, NEGATIVE, NEGATIVE, UNLABELLED, NEGATIVE]
    assert labels(task, {}) == [NEGATIVE] * 5
    assert labels(task, None) == [UNLABELLED] * 5


def test_a_named_negative_class_and_a_scope():
    against = {"label": {"from": "annotation", "positive": "T", "negative": "S"}}
    within = {"label": {"from": "annotation", "positive": "T"}, "within": "S"}
    areas = {"T": (0, 20), "S": (10, 40)}

    assert labels(against, areas) == [POSITIVE, UNLABELLED, NEGATIVE, NEGATIVE, UNLABELLED]
    assert labels(within, areas) == [OUT_OF_SCOPE, POSITIVE, NEGATIVE, NEGATIVE, OUT_OF_SCOPE]


@pytest.mark.parametrize(
    ("value", "label"),
    [
        ("kras", POSITIVE),
        ("KRAS.", POSITIVE),
        ("N.A.", UNLABELLED),
        ("EGFR", NEGATIVE),
        ("NA", UNLABELLED),
        ("Not Reported", UNLABELLED),
        ("not sequenced", UNLABELLED),
        ("#REF!", UNLABELLED),
        ("", UNLABELLED),
    ],
)
def test_an_unknown_value_is_not_a_negative(value, label):
    task = {"label": {"from": "slides", "column": "Driver", "positive": "KRAS"}}
    assert labels(task, row={"column:driver": value}) == [label] * 5


def test_regions_label_whole_tiles_unless_they_disagree():
    regions = pd.DataFrame(
        {"x": [0.0, 10, 35], "y": 0.0, "width": [20.0, 20, 15], "height": 10.0, "column:t": ["1", "0", "1.0"]}
    )

    found = labels({"label": {"from": "regions", "column": "t", "positive": "1"}}, regions=regions)

    assert found == [POSITIVE, UNLABELLED, NEGATIVE, UNLABELLED, POSITIVE]
