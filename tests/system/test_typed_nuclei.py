import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from histoaudit.api import run_study, segment_nuclei
from histoaudit.api.expectations import stage_expectations
from histoaudit.api.services import connect
from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import PANNUKE_TYPES, FeatureSource, SegmenterCard
from histoaudit.core.packs import PackedImages, put_pack
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.settings import Settings
from histoaudit.core.stages import read_manifest
from histoaudit.core.tables import get_table
from histoaudit.flows.masks import mask_request, require_both_classes_drawn, with_other_masks
from histoaudit.imaging.codec import decode, encode
from histoaudit.imaging.nuclei import UNTYPED, resampled
from histoaudit.models.hovernet import HoverNet
from histoaudit.models.segmenter_files import save_segmenter
from histoaudit.study.loading import load_study
from histoaudit.v1 import common_pb2, tiling_pb2
from tests.support.needs import shared
from tests.support.nuclei import DISC_TYPES, discs

PATIENTS = 72


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The label shows only in the colour of the large nuclei."""
    folder = tmp_path_factory.mktemp("discs")
    for number in range(PATIENTS):
        example = discs(100 + number, 128, tries=12)
        large = example.nuclei.type_map == 1
        example.pixels[large, 0] += 35 * (number % 2)
        Image.fromarray(example.pixels).save(folder / f"{number}.png")
        Image.fromarray(large).save(folder / f"{number}_large.png")
    rows = [(f"{n}.png", f"p{n}", 0.25, n % 2, f"{n}_large.png", f"found/{n}.geojson") for n in range(PATIENTS)]
    pd.DataFrame(rows, columns=["slide", "patient", "mpp", "label", "Large mask", "found"]).to_csv(
        folder / "slides.csv", index=False
    )
    return folder


def study_in(folder, relies_on, **more):
    study = {
        "slides": "slides.csv",
        "tiles": {"size_px": 32, "stain": "none", "encoding": "png"},
        "folds": 2,
        "training": {"epochs": 6, "batch_size": 16, "learning_rate": 3e-4},
        "sampling": {"masking_tiles": 4, "saliency_tiles": 1},
        "tasks": {name: {"label": {"from": "slides", "column": "label"}, "relies_on": name} for name in relies_on},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study | more, sort_keys=False))
    return folder / "study.yaml"


def feature_check(audit):
    return next(check for check in audit.checks if check.kind == "feature")


def test_masking_finds_the_type_that_carries_the_label_from_a_segmenter_files_or_masks(
    cohort, light_segmenter, shared_prefect, tmp_path
):
    nuclei = {"model": str(light_segmenter), "tumour": "Large"}

    run = run_study(study_in(cohort, ["tumour nuclei", "small nuclei", "large mask"], nuclei=nuclei), tmp_path)

    tumour, small, own_masks = run.audits
    assert [feature_check(audit).outcome for audit in run.audits] == ["pass", "undecided", "pass"]
    assert [row.nucleus_type for row in tumour.nuclei.overlap] == ["", *DISC_TYPES]
    lost = {(row.form, row.nucleus_type): row.skill_lost for row in small.nuclei.masking}
    assert len(lost) == 6
    for form in ("audit", "paper"):
        assert lost[form, "large"].low > 0
        assert lost[form, "small"].value < 0.1
    assert lost["audit", "large"] == feature_check(tumour).skill_lost
    assert (own_masks.nuclei.subject, own_masks.nuclei.types) == ("large mask", ())
    assert "large (tumour)" in run.report.read_text()

    segment_nuclei(
        [cohort / f"{n}.png" for n in range(PATIENTS)], cohort / "found", model=light_segmenter, slide_mpp=0.25
    )
    (imported,) = run_study(study_in(cohort, ["large nuclei"], nuclei={"from": "found"}), tmp_path).audits

    assert feature_check(imported).outcome == "pass"
    for ours, theirs in zip(tumour.nuclei.overlap, imported.nuclei.overlap, strict=True):
        assert theirs.score.value == pytest.approx(ours.score.value, abs=0.05)


@pytest.mark.parametrize(
    ("relies_on", "nuclei", "cause"),
    [
        ("tumour nuclei", {}, "untyped"),
        ("nuclei", {"mask": "small"}, "untyped"),
        ("nuclei", {"types": ["a", "b"]}, "untyped"),
        ("tumour nuclei", {"model": "LIGHT"}, "Name it as 'tumour'"),
        ("dead nuclei", {"model": "LIGHT"}, "Name one of: large, small"),
        ("nuclei", {"model": "absent.pth"}, "no such file"),
        ("nuclei", {"model": "slides.csv"}, "not a file of plain tensors"),
        ("nuclei", {"from": "absent"}, "absent"),
        ("glands", {}, "a column of mask files"),
    ],
)
def test_what_cannot_be_found_is_refused_before_any_work(cohort, light_segmenter, store, relies_on, nuclei, cause):
    nuclei = {key: str(light_segmenter) if value == "LIGHT" else value for key, value in nuclei.items()}
    with pytest.raises(InputError, match=cause):
        stage_expectations(store, load_study(study_in(cohort, [relies_on], nuclei=nuclei)))


def test_masks_must_not_be_missing_for_some_slides_or_for_one_class(cohort, tmp_path):
    folder = shutil.copytree(cohort, tmp_path / "copy")
    (folder / "slides.csv").write_text((folder / "slides.csv").read_text().replace(",3_large.png", ","))
    tiles = pd.DataFrame({"label": [True] * 4 + [False] * 4, "instances": [9, 8, 7, 9, 0, 0, 0, 2]})

    with pytest.raises(InputError, match="line 5: 'large mask' is empty"):
        load_study(study_in(folder, ["large mask"]))
    with pytest.raises(InputError, match="100% of the sampled tiles of 'tumour' and 25% of 'benign'"):
        require_both_classes_drawn(tiles, FeatureSource(drawn={}), ("tumour", "benign"))


def test_the_papers_control_is_always_another_tiles_mask():
    tiles = pd.DataFrame(
        {"tile_crc32": [5, 3, 9, 1, 7]}
        | {f"types_{name}": range(5) for name in ("object", "offset", "length", "crc32")}
    )

    others = with_other_masks(tiles.set_axis(range(10, 15)), 0)

    assert sorted(others["other_types_offset"]) == list(range(5))
    assert (others["other_types_offset"] != others["types_offset"]).all()


def test_the_service_offers_all_three_segmenters(light_segmenter, store, tmp_path):
    pixels = resampled(np.array(Image.open(shared("nuclei/consep/images/train_18.jpg")))[:160, :160], 0.25, 0.5)
    tiles = put_pack(store, [{"x": 0, "y": 0, "image": encode(pixels, "png")}], "tile", None)[1].assign(
        x=0, y=0, stains=b""
    )
    card = SegmenterCard(architecture="hovernet_fast", mpp=0.25, outputs=PANNUKE_TYPES)
    weights = (light_segmenter.read_bytes(), save_segmenter(HoverNet("fast", 5).state_dict(), card))
    found = []

    with connect(Settings(store=str(tmp_path / "store"))) as client:
        for key in ("", *(store.put(each, "safetensors") for each in weights)):
            request = mask_request(store, tiles, TileRecipe(size_px=80), FeatureSource(segmenter=key))
            manifest = read_manifest(store, client.call(request).manifest, "segmentation")
            index = get_table(store, manifest.objects["index"], "image_index")
            found.append((tuple(manifest.summary["types"]), decode(PackedImages(store, index, "types")[0])))

    assert [names for names, _ in found] == [(), tuple(DISC_TYPES), card.types]
    assert {types.shape for _, types in found} == {(80, 80)}
    assert set(np.unique(found[0][1])) == {0, UNTYPED}
    assert 0 < found[1][1].max() <= 2


def test_normalisation_does_not_turn_bare_stroma_into_nuclei(store, tmp_path):
    points = pd.read_csv(shared("breast/nuclei_points.csv")).query("slide.str.contains('AC-A2B8')")
    field, recipe = str(shared("breast") / points["slide"].iloc[0]), TileRecipe(size_px=112)
    slide, found = tiling_pb2.SlideSource(path=field, mpp=0.5), []

    with connect(Settings(store=str(tmp_path / "store"), slide_roots=[field])) as client:
        output = client.call(tiling_pb2.TileSlideRequest(slide=slide, recipe=common_pb2.TileRecipe(size_px=112)))
        objects = read_manifest(store, output.manifest, "tiling").objects
        tiles = get_table(store, objects["grid"], "tile_grid").assign(tile_object=objects["tiles"])
        marked = tiles.set_index(["x", "y"]).index.isin(list((points[["x", "y"]] // 112 * 112).itertuples(index=False)))
        bare = tiles[~marked & (tiles["status"] == "kept")]
        for listed in (bare, bare.assign(stains=b"")):
            output = client.call(mask_request(store, listed, recipe, FeatureSource()))
            index = read_manifest(store, output.manifest, "segmentation").objects["index"]
            found.append(get_table(store, index, "image_index")["instances"].mean())

    in_own_colours, as_normalised = found
    assert in_own_colours < as_normalised / 4
