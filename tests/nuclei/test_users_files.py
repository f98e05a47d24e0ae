import gzip
import json

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import PANNUKE_TYPES
from histoaudit.imaging.mask_images import read_mask
from histoaudit.imaging.nuclei import UNTYPED, Nuclei
from histoaudit.segmentation.drawn import drawing_from, drawn_table
from histoaudit.segmentation.metrics import compare
from histoaudit.study.shape_files import SlideFacts, read_feature, read_nuclei
from tests.support.needs import shared
from tests.support.nuclei import CONSEP_TYPES, consep

SLIDE = SlideFacts(400, 400, 20.0)


def square(x, y, side):
    return {"type": "Polygon", "coordinates": [[[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]]}


def feature(geometry, kind="detection", name=None, **more):
    properties = {"objectType": kind} | ({"classification": {"name": name}} if name else {})
    return {"type": "Feature", "geometry": geometry, "properties": properties, **more}


def written(tmp_path, document, name="nuclei.json"):
    (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
    return tmp_path / name


def hovernet_json(nuclei, magnification):
    """As the authors' code writes it: OpenCV's contours, under numbers with gaps."""
    found = {}
    for number in range(1, len(nuclei) + 1):
        contours, _ = cv2.findContours(
            (nuclei.instances == number).astype(np.uint8), cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE
        )
        found[7 * number] = {
            "contour": contours[0][:, 0].tolist(),
            "type": int(nuclei.type_of[number]),
            "type_prob": 0.9,
        }
    return {"mag": magnification, "nuc": found}


@pytest.mark.parametrize(("magnification", "side_px"), [(None, 800), (40, 400)])
def test_hovernets_json_gives_back_its_nuclei_at_the_slides_scale(tmp_path, magnification, side_px):
    truth = consep("train_1", 800).nuclei
    path = written(tmp_path, hovernet_json(truth, magnification))

    table = drawn_table(path, SlideFacts(side_px, side_px, 20.0), CONSEP_TYPES)

    found = drawing_from(table, CONSEP_TYPES).painted((0, 0, side_px, side_px), (800, 800))
    compared = compare(truth, found)
    assert compared.dice > 0.99
    assert compared.detection_f1 > 0.98
    np.testing.assert_array_equal(*compared.matched_types.T)


def test_hovernets_numbers_need_names_and_its_magnification_needs_the_slides(tmp_path):
    path = written(tmp_path, {"mag": 40, "nuc": {"5": {"contour": [[2, 2], [9, 2], [9, 9]], "type": 4}}})

    assert read_nuclei(path, SLIDE, PANNUKE_TYPES).names == ["inflammatory"]
    with pytest.raises(InputError, match="0 types are named"):
        read_nuclei(path, SLIDE, ())
    with pytest.raises(InputError, match="cannot be related"):
        read_nuclei(path, SlideFacts(400, 400, None), PANNUKE_TYPES)


def test_a_cells_nucleus_is_read_and_the_region_around_the_cells_is_not(tmp_path):
    features = [
        feature(square(0, 0, 100), "annotation", "Tumor"),
        feature(square(8, 8, 20), "cell", "Tumor", nucleusGeometry=square(12, 12, 8)),
        feature(square(40, 40, 4)),
    ]
    path = written(tmp_path, {"type": "FeatureCollection", "features": features}, "cells.geojson")

    types = drawing_from(drawn_table(path, SLIDE, ()), ["stroma", "tumor"]).painted((10, 10, 50, 50), (20, 20)).type_map

    expected = np.zeros((20, 20), np.uint8)
    expected[1:5, 1:5], expected[15:17, 15:17] = 2, UNTYPED
    np.testing.assert_array_equal(types, expected)


def test_files_that_qupath_and_imagescope_wrote_are_read():
    old = read_nuclei(
        shared("annotations/qupath/old_list_annotation_with_cells.json"), SlideFacts(10**5, 10**5, None), ()
    )
    path = shared("slides/TCGA-5P-A9K0-01Z-00-DX1_2.xml")

    monusac = read_nuclei(path, SlideFacts(756, 763, 40.0), ())

    assert {"Cell", "Nucleus"} <= set(old.names)
    assert len(monusac.areas) == path.read_text().count("<Region ")
    assert "Epithelial" in monusac.names


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("[{", "or HoVer-Net's JSON"),
        ("[" * 100_000, "or HoVer-Net's JSON"),
        ({"cells": []}, "holds neither"),
        ({"nuc": {"1": {"centroid": [1, 2]}}}, "holds neither"),
        ([feature({"type": "Polygon", "coordinates": "x"})], "malformed"),
        ([feature({"type": "Point", "coordinates": [1, 2]})], "points, lines"),
        ([feature(square(1, 1, 9), "cell")], "cells without a nucleus"),
        ([feature(square(0, 0, 300), "annotation", "Tumor")], "are no nuclei"),
        ([feature(square(500, 500, 9))], "beyond the slide"),
        ([feature(square(1, 1, 1e300))], "not a number of pixels"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_outlines_is_never_read_as_empty(tmp_path, document, cause):
    with pytest.raises(InputError, match=rf"nuclei\.json: .*{cause}"):
        read_nuclei(written(tmp_path, document), SLIDE, ())


def test_a_slide_without_nuclei_has_an_empty_drawing(tmp_path):
    table = drawn_table(written(tmp_path, {"mag": None, "nuc": {}}), SLIDE, ())
    assert not drawing_from(table, []).painted((0, 0, 9, 9), (9, 9)).instances.any()


def painted(numbers, *values, dtype=np.uint8):
    return Image.fromarray(np.array(values, dtype)[numbers])


def with_palette(numbers, *colours):
    image = Image.fromarray(numbers.astype(np.uint8))
    image.putpalette(np.ravel(colours).tolist())
    return image


BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (255, 0, 0)
OBJECTS = np.kron(np.random.default_rng(0).choice(3, (5, 6), p=[0.6, 0.2, 0.2]), np.ones((8, 8), int))
RAMP = np.linspace(0, 1, 48) * np.ones((40, 1))
CLEAR_MASKS = {
    "one bit": Image.fromarray(OBJECTS > 0),
    "0 and 1": painted(OBJECTS, 0, 1, 1),
    "numbers": painted(OBJECTS, 0, 1, 2),
    "16 bits": painted(OBJECTS, 0, 3, 700, dtype=np.uint16),
    "floats": painted(OBJECTS, 0, 1, 1, dtype=np.float32),
    "red": painted(OBJECTS, BLACK, RED, RED),
    "dark red": painted(OBJECTS, BLACK, (200, 0, 0), (200, 0, 0)),
    "palette": with_palette(OBJECTS, BLACK, RED, (0, 90, 0)),
    "palette with white first": with_palette(OBJECTS == 0, WHITE, BLACK),
    "white on transparent": painted(OBJECTS, (*WHITE, 0), (*WHITE, 255), (*WHITE, 255)),
    "black on transparent": painted(OBJECTS, (*BLACK, 0), (*BLACK, 255), (*BLACK, 255)),
}
UNCLEAR_MASKS = {
    "red on white": (painted(OBJECTS, WHITE, RED, RED), "both colour and white"),
    "pink on white": (painted(OBJECTS, WHITE, (255, 220, 220), WHITE), "both colour and white"),
    "red and black on white": (with_palette(OBJECTS, WHITE, RED, BLACK), "both colour and white"),
    "grey on white": (painted(OBJECTS, 255, 150, 150), "no black background"),
    "background of 1": (painted(OBJECTS, 1, 2, 3), "no black background"),
    "background of 1 in 16 bits": (painted(OBJECTS, 1, 2, 700, dtype=np.uint16), "no black background"),
    "background of -1": (painted(OBJECTS, -1, 0, 1, dtype=np.int32), "no black background"),
    "void": (painted(OBJECTS, 0, 1, 255), "small numbers and white"),
    "void in a palette": (with_palette(np.array([0, 1, 255])[OBJECTS], BLACK, *[RED] * 255), "small numbers and white"),
    "probabilities": (Image.fromarray(RAMP.astype(np.float32)), "many grey levels"),
    "probabilities in 8 bits": (Image.fromarray((255 * RAMP).astype(np.uint8)), "many grey levels"),
    "low probabilities": (Image.fromarray((100 * RAMP).astype(np.uint8)), "many grey levels"),
    "probabilities in 16 bits": (Image.fromarray((65535 * RAMP).astype(np.uint16)), "many grey levels"),
}


@pytest.mark.parametrize("name", CLEAR_MASKS)
def test_a_mask_reads_the_same_however_it_was_saved(tmp_path, name):
    CLEAR_MASKS[name].save(path := tmp_path / ("mask.tif" if name == "floats" else "mask.png"))
    np.testing.assert_array_equal(read_mask(path), OBJECTS > 0)


@pytest.mark.parametrize("name", UNCLEAR_MASKS)
def test_a_mask_that_could_be_read_two_ways_is_refused(tmp_path, name):
    image, cause = UNCLEAR_MASKS[name]
    image.save(path := tmp_path / "mask.tif")
    with pytest.raises(InputError, match=rf"mask\.tif: has .*{cause}"):
        read_mask(path)


@pytest.mark.parametrize("mask", [np.zeros((40, 48), bool), np.ones((40, 48), bool), np.roll(OBJECTS, 3, (0, 1)) > 0])
def test_an_empty_a_full_and_a_ringing_jpeg_are_read(tmp_path, mask):
    Image.fromarray(mask).convert("RGB").save(tmp_path / "mask.jpg")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.jpg"), mask)


def test_real_gland_masks_are_cut_at_half():
    for name in pd.read_csv(shared("colon/slides.csv"))["gland_mask"]:
        path = shared("colon") / name
        np.testing.assert_array_equal(read_mask(path), np.array(Image.open(path).convert("L")) >= 128, name)


def test_a_mask_may_be_smaller_than_its_slide_but_not_of_another_shape(tmp_path):
    mask = np.random.default_rng(0).random((10, 20)) < 0.5
    Image.fromarray(mask).save(path := tmp_path / "mask.png")

    found = drawing_from(drawn_table(path, SlideFacts(160, 80, None), None), []).painted((32, 16, 64, 48), (8, 8))

    np.testing.assert_array_equal(found.instances, Nuclei.of(np.kron(mask[2:6, 4:8], np.ones((2, 2), int))).instances)
    with pytest.raises(InputError, match="not the shape of its slide"):
        drawn_table(path, SLIDE, None)


def test_a_photograph_is_not_taken_for_a_mask():
    with pytest.raises(InputError, match="not clear which pixels"):
        read_mask(shared("nuclei/consep/images/train_3.jpg"))


def test_qupath_counts_from_the_scanned_area(tmp_path):
    shapes = read_nuclei(written(tmp_path, [feature(square(1, 2, 9))]), SlideFacts(400, 400, None, (300, 100)), ())
    assert shapes.areas[0].bounds == (301, 102, 310, 111)


def test_a_few_cells_without_a_nucleus_and_gzip_are_ordinary(tmp_path):
    cells = [feature(square(9 * n, 0, 8), "cell", nucleusGeometry=square(9 * n, 0, 4) if n else None) for n in range(9)]
    (path := tmp_path / "cells.geojson.gz").write_bytes(gzip.compress(json.dumps(cells).encode()))
    assert len(drawn_table(path, SLIDE, ())) == 8


@pytest.mark.parametrize(
    "other", [feature(square(0, 0, 8), name="Gland"), feature(square(0, 0, 8), "annotation", "Stroma")]
)
def test_a_features_file_must_hold_one_kind_of_thing(tmp_path, other):
    gland = feature(square(100, 100, 200), "annotation", "Gland")

    assert read_feature(written(tmp_path, [gland]), SLIDE).areas[0].area == 200**2
    with pytest.raises(InputError, match="the feature is unclear"):
        read_feature(written(tmp_path, [gland, other]), SLIDE)
