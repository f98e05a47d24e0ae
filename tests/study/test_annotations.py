import json
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import shapely

from histoaudit.core.errors import InputError
from histoaudit.core.study_result import Predictor
from histoaudit.study.annotation_spec import AnnotationSpec
from histoaudit.study.annotations import read_drawing, read_outlines
from histoaudit.study.outlines import tile_boxes
from histoaudit.study.scope import outlines_for, with_annotations
from histoaudit.study.spec import StudySpec
from tests.support.drawings import asap_xml, geojson, square
from tests.support.needs import shared

ENCLOSE_NOTHING = ("asap/pointset_no_group.xml", "qupath/old_polyline.json")


def test_asap_and_qupath_areas_match_the_expected_ones():
    expected = pd.read_csv(shared("annotations/expected/other_formats.csv"), keep_default_na=False)
    for name, rows in expected.groupby("file"):
        drawing = read_drawing(shared(f"annotations/{name}"), lambda: (0, 0))

        areas = pd.Series(shapely.area(drawing.areas), drawing.names, float).groupby(level=0).sum()
        assert areas.to_dict() == pytest.approx(
            rows.query("area_sum > 0").groupby("label")["area_sum"].sum().to_dict(), rel=2e-4, abs=0.1
        )
        assert (drawing.repaired, drawing.without_area) == (
            rows["invalid"].sum(),
            rows.query("area_sum == 0")["n"].sum(),
        )


def test_every_drawn_imagescope_layer_has_its_expected_area(tmp_path):
    layers = pd.read_csv(shared("annotations/expected/imagescope_layers.csv")).query("layer_type == 4 and polygons > 0")
    for name, layer_id, area in layers[["file", "layer_id", "union_minus_holes_px_recomputed"]].itertuples(index=False):
        tree = ElementTree.parse(shared(f"annotations/{name}"))
        tree.getroot()[:] = tree.findall(f"Annotation[@Id='{layer_id}']")
        tree.write(tmp_path / "layer.xml")

        found = shapely.union_all(list(read_outlines(tmp_path / "layer.xml").areas.values()))

        assert found.area == pytest.approx(area, rel=1e-3), (name, layer_id)


def test_each_file_is_read_or_refused_with_its_cause():
    refused = {}
    for path in sorted(shared("annotations").glob("[ahiq]*/*")):
        try:
            assert read_outlines(path).areas
        except InputError as error:
            refused[f"{path.parent.name}/{path.name}"] = str(error)

    assert "is from HALO" in refused.pop("halo/holes.annotations")
    assert tuple(refused) == ENCLOSE_NOTHING
    assert all("only points and lines" in message for message in refused.values())


def test_exclusion_groups_are_holes_and_an_island_in_one_stays(tmp_path):
    shapes = [
        ("_0", square(0, 0, 100)),
        ("_1", square(40, 40, 10)),
        ("_2", square(20, 20, 50)),
        ("Exclusion", square(80, 80, 10)),
    ]
    (path := tmp_path / "a.xml").write_text(asap_xml(shapes))

    mapped = read_outlines(path, spec=AnnotationSpec(classes={"Tumor": ["_0", "_1"]}, holes="_2"))

    assert {name: area.area for name, area in mapped.areas.items()} == {"Tumor": 100**2 - 50**2 + 10**2 - 10**2}
    assert list(read_outlines(path).areas) == ["_0", "_1", "_2"]


def test_every_part_of_a_region_counts_without_its_holes(tmp_path):
    parts = shapely.MultiPolygon([shapely.box(0, 0, 30, 30) - shapely.box(10, 10, 20, 20), shapely.box(50, 0, 60, 10)])
    feature = {"type": "Feature", "geometry": parts.__geo_interface__, "properties": {"classification": {"name": "T"}}}
    (tmp_path / "a.geojson").write_text(json.dumps(feature))

    classes = read_outlines(tmp_path / "a.geojson").classes(tile_boxes([0, 10, 35, 50], [0, 10, 0, 0], 10))

    assert classes.tolist() == ["T", "outside", "outside", "T"]


def test_a_real_exclusion_group_is_taken_out():
    path = shared("annotations/asap/tumor_036_cut.xml")
    plain = read_outlines(path).areas

    cut = read_outlines(path, spec=AnnotationSpec(holes="Negative")).areas

    assert list(cut) == ["metastasis"]
    assert cut["metastasis"].area == pytest.approx(plain["metastasis"].difference(plain["negative"]).area)
    assert cut["metastasis"].area < plain["metastasis"].area


def test_unlabelled_ignored_and_unclassified_outlines_are_never_tumour(tmp_path):
    shapes = [
        ("Tumor", square(0, 0, 20)),
        ("Fold", square(10, 0, 10)),
        ("Note", square(20, 0, 10)),
        ("", square(30, 0, 10)),
    ]
    (path := tmp_path / "a.geojson").write_text(geojson(shapes))

    outlines = read_outlines(path, spec=AnnotationSpec(unlabelled="fold", ignore="note"))

    assert outlines.classes(tile_boxes([0, 10, 20, 30], [0] * 4, 10)).tolist() == [
        "Tumor",
        "Fold",
        "outside",
        "Unclassified",
    ]


def test_only_qupath_counts_from_the_scanned_area_and_that_can_be_turned_off(tmp_path):
    (tmp_path / "a.json").write_text(geojson([("T", square(0, 0, 9))]))
    (tmp_path / "a.xml").write_text(asap_xml([("T", square(0, 0, 9))]))

    def corner(name, **spec):
        return read_outlines(tmp_path / name, lambda: (640, 320), AnnotationSpec(**spec)).areas["T"].bounds[:2]

    assert [corner("a.json"), corner("a.json", qupath_origin="plane"), corner("a.xml")] == [(640, 320), (0, 0), (0, 0)]


def test_cells_beside_the_outlines_are_no_outlines(tmp_path):
    both = json.loads(geojson([("Tumor", square(0, 0, 9)), ("Tumor", square(50, 50, 4))]))
    both["features"][1]["properties"]["objectType"] = "detection"
    (tmp_path / "both.json").write_text(json.dumps(both))
    (tmp_path / "cells.json").write_text(json.dumps(both["features"][1:]))

    assert read_outlines(tmp_path / "both.json").areas["Tumor"].area == 81
    with pytest.raises(InputError, match="only cells or detections"):
        read_outlines(tmp_path / "cells.json")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(".5", ",5").encode(),
        lambda text: text.replace('"1.0"?>', '"1.0" encoding="UTF-16"?>').encode("utf-16"),
        lambda text: text.replace('"1.0"?>', '"1.0" encoding="ISO-8859-1"?>').encode("latin-1"),
    ],
)
def test_xml_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "a.XML").write_bytes(save(asap_xml([("Tumör", square(0.5, 0.5, 9))])))
    assert read_outlines(tmp_path / "a.XML").areas["Tumör"].bounds == (0.5, 0.5, 9.5, 9.5)


def test_a_fine_outline_of_many_vertices_is_read_whole(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 100_000, endpoint=False)
    (tmp_path / "a.json").write_text(geojson([("T", 40_000 + 30_000 * np.c_[np.cos(angles), np.sin(angles)])]))
    assert read_outlines(tmp_path / "a.json").areas["T"].area == pytest.approx(np.pi * 30_000**2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<Annotations><Annotation><Points><P x="1" y="2"/></Points></Annotation></Annotations>', "another tool"),
        (geojson([("T", np.array([[0, 0], [5, 5], [9, 9]]))]), "enclose nothing"),
    ],
)
def test_shapes_that_give_no_area_are_not_a_slide_without_tumour(text, cause, tmp_path):
    (tmp_path / "a").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_outlines(tmp_path / "a")


def test_a_new_slides_outlines_mean_what_they_meant_in_the_models_study(tmp_path):
    tasks = {
        "t": {"label": {"from": "slides", "column": "y"}, "within": "Tumor"},
        "u": {"label": {"from": "annotation", "positive": "Stroma"}},
    }
    meanings = {"classes": {"Tumor": "_0"}, "holes": "normal", "qupath_origin": "plane"}
    study = StudySpec(slides="slides.csv", annotations=meanings, tasks=tasks)
    registered = with_annotations(Predictor(task="t", model="m", tiles=None, within="Tumor"), study)
    predictor, path = Predictor.model_validate_json(registered.model_dump_json()), tmp_path / "a.geojson"
    drawn = [("Tumor", square(0, 0, 30)), ("_0", square(50, 0, 10)), ("normal", square(9, 9, 5))]
    path.write_text(geojson([*drawn, ("Stroma", square(70, 0, 9))]))

    tumour = outlines_for(predictor, path, lambda: (500, 500)).areas["Tumor"]

    assert (tumour.area, tumour.bounds) == (900 + 100 - 25, (0, 0, 60, 30))
    path.write_text(geojson([*drawn, ("Tumour", square(70, 0, 9))]))
    with pytest.raises(InputError, match="has outlines of 'Tumour'"):
        outlines_for(predictor, path)
