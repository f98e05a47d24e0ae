"""The viewer in Chromium, on real tissue. Every test also fails on a console error or an outside request."""

import io
import json
import re
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from scipy.special import expit
from skimage.registration import phase_cross_correlation

from histoaudit.api import view_run
from histoaudit.core.atlas import read_atlas
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.nuclei import type_colour
from histoaudit.core.store import Store
from histoaudit.core.study_result import StudyResult
from histoaudit.report.figures import NEGATIVE_RGB, POSITIVE_RGB
from tests.support.cohorts import HOSTILE_SITE
from tests.support.needs import program
from tests.support.tissue_study import SCANNED, with_atlas

TILE_PX = 112
THRESHOLD = 1.0  # a logit
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=["--disable-gpu", "--disable-quic"])


@contextmanager
def opened(browser, folder):
    problems = []
    with view_run(folder) as address, browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page = context.new_page()
        page.on("console", lambda message: message.type in ("error", "assert") and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith((address, "blob:", "data:")) or problems.append(sent.url))
        page.goto(address)
        expect(page.locator("#heat-progress")).to_have_text("All 16 tiles are scored.")
        expect(page.locator("#scale")).to_be_visible()
        yield page
        expect(page.locator("#error")).to_be_hidden()
    assert not problems


@pytest.fixture
def page(browser, tissue_run):
    with opened(browser, tissue_run) as page:
        yield page


@pytest.fixture(scope="module")
def first_field(tissue_run):
    """The first slide's pixels, and its tiles as the first audit scored them."""
    name = pd.read_csv(tissue_run.parent / "slides.csv")["slide"][0]
    tiles = pd.read_parquet(tissue_run / "scores.parquet").query("task == 'tumour' and model == 'resnet18'")
    return Image.open(tissue_run.parent / name), tiles[tiles["slide"] == name]


def on_screen(page, image):
    """Where an image lies once it is fitted into the stage: its corner, and the scale."""
    box = page.locator("#slide").bounding_box()
    scale = min(box["width"] / image.width, box["height"] / image.height)
    return np.array([box["x"], box["y"]]) + ([box["width"], box["height"]] - np.multiply(image.size, scale)) / 2, scale


def seen(page, image):
    """What the screen shows, in the image's own pixels, once it has stopped changing."""
    corner, scale = on_screen(page, image)
    shots = [b"", page.screenshot()]
    while shots[-1] != shots[-2]:
        page.wait_for_timeout(400)
        shots.append(page.screenshot(style=".navigator, #scale, #hover { visibility: hidden }"))
    box = (*corner, *(corner + np.multiply(image.size, scale)))
    return np.asarray(Image.open(io.BytesIO(shots[-1])).convert("RGB").resize(image.size, box=box), float)


def test_the_tissue_and_each_tiles_colour_lie_where_they_belong(browser, tissue_run, first_field, tmp_path):
    (image, tiles), store = first_field, Store(FolderBlobs(tissue_run / "store"), "local")
    result = store.get_json(read_atlas(tissue_run).audit, StudyResult)
    audits = [each.model_copy(update={"threshold": THRESHOLD}) for each in result.audits]
    folder = with_atlas(tissue_run, tmp_path, audit=store.put_json(result.model_copy(update={"audits": audits})))

    with opened(browser, folder) as page:
        for key in "hor":
            page.keyboard.press(key)
        tissue = seen(page, image)
        page.keyboard.press("h")
        page.select_option("#heat-kind", "label")
        page.locator("#opacity").fill("1")
        labels = seen(page, image)
        page.select_option("#heat-kind", "score")
        scores = seen(page, image)
        expect(page.locator("#ramp-threshold")).to_have_text("0.731")

    assert np.corrcoef(tissue.ravel(), np.ravel(image))[0, 1] > 0.95
    assert np.abs(phase_cross_correlation(tissue, np.asarray(image), upsample_factor=10)[0]).max() < 0.5
    assert set(tiles["label"]) == {0, 1}
    for tile in tiles.itertuples():
        inside = np.s_[tile.y + 2 : tile.y + TILE_PX - 2, tile.x + 2 : tile.x + TILE_PX - 2]
        assert np.abs(labels[inside] - (POSITIVE_RGB if tile.label else NEGATIVE_RGB)).max() <= 2
        blue = np.interp(expit(tile.score - THRESHOLD), [0, 0.5, 1], [NEGATIVE_RGB[2], 247, POSITIVE_RGB[2]])
        assert np.abs(scores[inside][..., 2] - blue).max() <= 2


def test_a_click_shows_that_tiles_score_and_saliency(page, first_field):
    image, tiles = first_field
    tile, (corner, scale) = tiles.iloc[-1], on_screen(page, image)

    page.mouse.click(*(corner + (np.array([tile["x"], tile["y"]]) + TILE_PX / 2) * scale))

    label = "tumour" if tile["label"] else "other"
    expect(page.locator("#tile-facts")).to_contain_text(
        f"{expit(tile['score']):.2f}); label {label}. Region: tissue {label}."
    )
    expect(page.locator("#tile-saliency")).to_have_js_property("naturalWidth", 256)
    expect(page.locator("#explained")).to_have_value(str(int(tile["score"] >= 0)))
    before = page.locator("#tile-saliency").get_attribute("src")
    page.select_option("#explained", str(int(tile["score"] < 0)))
    expect(page.locator("#tile-note")).not_to_contain_text("Computing")
    assert page.locator("#tile-saliency").get_attribute("src") not in (before, None)


def test_nuclei_are_drawn_by_type_and_layers_download(page, first_field):
    image, _ = first_field

    def stromal_pixels():
        return np.count_nonzero(np.abs(seen(page, image) - type_colour(2)).max(axis=2) < 40)

    for key in "hn":
        page.keyboard.press(key)
    expect(page.locator("#nuclei-note")).to_contain_text("From the files in column 'nuclei'")
    drawn = stromal_pixels()
    page.get_by_label("stromal").uncheck()

    assert drawn > 50 > 10 * stromal_pixels()
    with page.expect_download() as download:
        page.click("#export-heatmap")
    assert download.value.suggested_filename.endswith(".tumour.resnet18.geojson")
    assert len(json.loads(download.value.path().read_text())["features"]) == 16


def test_each_audit_shows_its_verdict_and_users_text_stays_text(page, tissue_run):
    audits = json.loads((tissue_run / "audit.json").read_text())["audits"]

    for audit in audits:
        page.select_option("#task", audit["task"])
        page.select_option("#model", audit["model"])
        expect(page.locator("#verdict-reason")).to_have_text(audit["reason"])
        expect(page.locator("#export-heatmap")).to_have_attribute(
            "download", re.compile(f"{audit['task']}.{audit['model']}")
        )

    expect(page.locator("#slide-facts")).to_contain_text(f"Patient {HOSTILE_SITE}")
    expect(page.locator("#ramp-negative")).to_contain_text(HOSTILE_SITE)
    assert page.locator("[onerror]").count() == 0


def test_a_scanned_slide_without_labels_is_found_scored_and_zoomed(page):
    page.select_option("#task", "coin")
    page.select_option("#model", "shufflenet_v2")
    page.fill("#filter", "ELSEWHERE")
    expect(page.locator("#slides button")).to_have_count(1)

    page.click("#slides button")

    expect(page.locator("#heat-progress")).to_have_text(re.compile(r"All 1\d\d tiles are scored"))
    expect(page.locator("#heat-note")).to_contain_text("2 models that never saw this patient. Tiles not inside Tumor")
    expect(page.locator("#seen")).to_be_hidden()
    with page.expect_response(re.compile("/image/0/")):
        page.get_by_role("button", name="20\N{MULTIPLICATION SIGN}").click()
    expect(page.locator("#scale")).to_contain_text("50 µm · 20")
    expect(page.locator("#scale i")).to_have_js_property("offsetWidth", 100)
    page.reload()
    expect(page.locator("#slide-name")).to_have_text(SCANNED)


def test_a_patient_whom_every_model_saw_is_plainly_marked(browser, tissue_run, tmp_path):
    audits = json.loads((tissue_run / "viewer.json").read_text())["audits"]
    for fold in audits[0]["folds"]:
        fold["seen"].append(HOSTILE_SITE)

    with opened(browser, with_atlas(tissue_run, tmp_path, audits=audits)) as page:
        expect(page.locator("#seen")).to_be_visible()
        with page.expect_download() as download:
            page.click("#export-heatmap")
        assert download.value.suggested_filename.endswith(".seen-in-training.geojson")
        assert download.value.path().read_text().count("(seen in training)") == 16
        page.keyboard.press("j")
        expect(page.locator("#heat-note")).to_contain_text("never saw")
        expect(page.locator("#seen")).to_be_hidden()
