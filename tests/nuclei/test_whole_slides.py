import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from histoaudit.api import segment_nuclei
from histoaudit.core.errors import InputError
from histoaudit.core.settings import Settings
from histoaudit.imaging.nuclei import Nuclei
from histoaudit.imaging.shapes import Shapes, outlined
from histoaudit.imaging.slides import open_slide
from histoaudit.phantom.files import write_svs
from histoaudit.segmentation import export
from histoaudit.segmentation.metrics import compare
from histoaudit.segmentation.segmenters import open_segmenter
from histoaudit.segmentation.whole_slide import segment_slide
from tests.support.needs import histoaudit, shared
from tests.support.nuclei import consep

WATERSHED = open_segmenter(None, Settings())


class ReadsTheAnswer:
    """For an image whose red and green hold each pixel's instance number."""

    mpp, types = 0.25, ()

    def segment(self, pixels, mpp):
        return Nuclei.of(pixels[..., 0] * np.int32(256) + pixels[..., 1])


def in_blocks(path, mpp, segmenter, block_um):
    with open_slide(path) as slide, ThreadPoolExecutor(2) as pool:
        blocks = list(segment_slide(slide, mpp, segmenter, pool, 2, block_um=block_um))
    return Shapes(*(np.concatenate([getattr(each, part) for each in blocks]) for part in ("areas", "types")))


@given(st.integers(0, 10**6))
def test_outlines_hold_exactly_their_nucleis_pixels(seed):
    rng = np.random.default_rng(seed)
    nuclei = Nuclei.of(rng.integers(4, size=(9, 13)), rng.integers(3, size=(9, 13), dtype=np.uint8))
    box = (100, 50, 100 + 13 * 2, 50 + 9 * 2)

    shapes = outlined(nuclei, box)

    assert shapely.is_valid(shapes.areas).all()
    np.testing.assert_array_equal(shapes.painted(box, (9, 13)).instances, nuclei.instances)
    np.testing.assert_array_equal(shapes.painted(box, (9, 13)).type_map, nuclei.type_map)


@pytest.mark.parametrize("block_um", [37, 64, 125])
def test_no_nucleus_is_split_doubled_or_lost_at_a_seam(tmp_path, block_um):
    truth = consep("train_10", 700).nuclei
    Image.fromarray(np.dstack([*divmod(truth.instances, 256), 0 * truth.instances]).astype(np.uint8)).save(
        tmp_path / "a.png"
    )

    found = in_blocks(tmp_path / "a.png", 0.25, ReadsTheAnswer(), block_um)

    assert len(found) == len(truth)
    assert compare(truth, found.painted((0, 0, 700, 700), (700, 700))).pq == 1


def test_a_real_segmenters_blocks_agree_with_one_pass(tmp_path):
    Image.fromarray(consep("train_18", 800).pixels).save(path := tmp_path / "a.png")

    whole, blocks = (in_blocks(path, 0.25, WATERSHED, block_um) for block_um in (200, 50))

    assert len(blocks) == pytest.approx(len(whole), rel=0.02)
    assert shapely.union_all(blocks.areas).area > 0.995 * shapely.area(blocks.areas).sum()
    assert compare(*(each.painted((0, 0, 800, 800), (800, 800)) for each in (whole, blocks))).detection_f1 > 0.95


def test_the_command_writes_a_png_and_geojson_that_agree(tmp_path):
    image = shared("nuclei/consep/images/train_6.jpg")

    done = histoaudit("nuclei", "segment", image, "--slide-mpp", 0.25, "--out", tmp_path)

    assert done.returncode == 0, done.stderr
    with Image.open(tmp_path / "train_6.png") as png:
        assert (png.mode, png.size) == ("I;16", (1000, 1000))
        numbers = np.array(png)
    features = json.loads((tmp_path / "train_6.geojson").read_text())["features"]
    assert f"{len(features)} nuclei" in done.stdout
    assert [each["properties"]["measurements"]["instance"] for each in features] == np.unique(numbers)[1:].tolist()
    assert {each["properties"]["objectType"] for each in features} == {"detection"}
    centres = shapely.get_coordinates([shapely.geometry.shape(each["geometry"]).centroid for each in features])
    expected = np.array(ndimage.center_of_mass(numbers > 0, numbers, range(1, len(features) + 1)))[:, ::-1] + 0.5
    assert np.abs(centres - expected).max() < 0.3
    assert compare(WATERSHED.segment(consep("train_6").pixels, 0.25), Nuclei.of(numbers)).pq == 1


def test_a_slide_is_segmented_in_level_0_pixels_and_its_glass_is_empty(tmp_path, monkeypatch):
    pixels = np.full((1200, 2400, 3), 245, np.uint8)
    example = consep("train_18", 400)
    pixels[500:900, 1900:2300] = example.pixels
    write_svs(tmp_path / "slide.svs", pixels, 0.25)
    monkeypatch.setattr(export, "MAX_PNG_NUCLEI", 100)

    (file,) = segment_nuclei([tmp_path / "slide.svs"], tmp_path / "out")

    found = shapely.from_geojson(file.outlines.read_text())
    np.testing.assert_allclose(found.bounds, (1900, 500, 2300, 900), atol=4)
    assert len(found.geoms) == pytest.approx(len(WATERSHED.segment(example.pixels, 0.25)), rel=0.05)
    assert file.instances is None


def test_no_thread_reads_on_when_the_outlines_cannot_be_written(tmp_path, monkeypatch):
    def blocks(*_):
        try:
            yield Shapes(np.array([shapely.box(0, 0, 9, 9)]), np.zeros(1, np.uint8))
        finally:
            stopped.append(True)

    def write(file, features, **_):
        next(features)
        raise KeyboardInterrupt

    stopped = []
    Image.new("RGB", (99, 99), "pink").save(tmp_path / "a.png")
    monkeypatch.setattr(export, "segment_slide", blocks)
    monkeypatch.setattr(export, "write_geojson", write)

    with pytest.raises(KeyboardInterrupt) as held:  # as Python holds it until it exits
        segment_nuclei([tmp_path / "a.png"], tmp_path / "out", slide_mpp=0.25)

    assert stopped, held


def test_bad_images_are_named_and_do_not_stop_the_others(tmp_path):
    Image.fromarray(consep("train_1", 100).pixels).save(good := tmp_path / "good.png")
    (bad := tmp_path / "bad.jpg").write_text("no image")

    with pytest.raises(InputError, match=r"bad\.jpg: is not a slide"):
        segment_nuclei([bad, good], tmp_path / "out", slide_mpp=0.25)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["good.geojson", "good.png"]
    for options, cause in (({}, "states no pixel size"), ({"slide_mpp": 2}, "too small to segment")):
        with pytest.raises(InputError, match=cause):
            segment_nuclei([good], tmp_path / "out", **options)
    with pytest.raises(InputError, match="written over it"):
        segment_nuclei([good], tmp_path, slide_mpp=0.25)


@pytest.mark.parametrize("name", ["a.geojson", "a.png"])
def test_only_its_own_outputs_are_replaced(tmp_path, name):
    Image.fromarray(consep("train_1", 200).pixels).save(image := tmp_path / "a.jpg")
    (tmp_path / name).write_text("a pathologist's work")

    for _ in range(2):
        segment_nuclei([image], tmp_path / "out", slide_mpp=0.25)
    with pytest.raises(InputError, match="is another file"):
        segment_nuclei([image], tmp_path, slide_mpp=0.25)
    assert (tmp_path / name).read_text() == "a pathologist's work"
