import re
import shutil
from html.parser import HTMLParser

import pytest
from playwright.sync_api import sync_playwright

from histoaudit.api import run_study
from tests.support.cohorts import HOSTILE_SITE, edit_study
from tests.support.needs import program

SCREEN = {"width": 1280, "height": 800}
A4_TEXT_WIDTH_PX = 688


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += "" if self.lasttag == "style" else data


def test_the_report_opens_with_the_verdicts_and_needs_nothing_else(small_run):
    page = Page(small_run.report.read_text())

    assert page.text.index("Synthetic data") < page.text.index(small_run.audits[0].reason) < page.text.index("Checks")
    assert page.text.index("Checks") < page.text.index("Heatmaps") < page.text.index("Nuclei-gradient score")
    assert "untyped" in page.text
    assert "slides/phantom-001.svs" in page.text
    links = [value for _, attrs in page.tags for name, value in attrs.items() if name in ("src", "href")]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert {"Heatmap of the model's scores", "Saliency", "Nuclei"} <= {attrs.get("alt") for _, attrs in page.tags}


@pytest.fixture(scope="module")
def tissue_report(tissue_run, tmp_path_factory):
    """Real tissue under the paper profile, with the models that are already in the store."""
    study = shutil.copyfile(tissue_run.parent / "study.yaml", tissue_run.parent / "paper.yaml")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOAUDIT_STORE", str(tissue_run / "store"))
        return run_study(edit_study(study, profile="paper"), tmp_path_factory.mktemp("tissue_paper")).report


@pytest.fixture
def shown(tissue_report):
    """Fails on anything in the console, and on any request beyond the file."""
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=program("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport=SCREEN, offline=True)
        page.on("console", lambda message: problems.append(message.text))
        page.on(
            "request", lambda sent: sent.url.startswith(("data:", tissue_report.as_uri())) or problems.append(sent.url)
        )
        page.goto(tissue_report.as_uri())
        yield page
    assert not problems


def test_the_first_screen_holds_every_verdict_in_plain_words(shown):
    header = shown.locator("header")

    assert header.bounding_box()["height"] < SCREEN["height"]
    assert (header.locator(".verdict a").count(), header.locator(".reproduced").count()) == (4, 2)
    assert not re.search(r"AUROC|p =|logit", " ".join(header.locator(".reason").all_inner_texts()))


def test_every_picture_loads_every_link_lands_and_users_text_stays_text(shown):
    widths = shown.evaluate("[...document.images].map(image => image.naturalWidth)")
    targets = shown.evaluate("[...document.links].map(link => !!document.querySelector(link.hash))")

    assert (len(widths) > 50, min(widths) > 0, all(targets)) == (True, True, True)
    assert HOSTILE_SITE in shown.locator("header").inner_text()
    assert not shown.locator("script, [onerror]").count()


def test_it_prints_on_a4_with_nothing_cut_off(shown):
    shown.emulate_media(media="print")
    shown.set_viewport_size({"width": A4_TEXT_WIDTH_PX, "height": 1000})

    assert shown.evaluate("document.documentElement.scrollWidth") <= A4_TEXT_WIDTH_PX
    assert len(re.findall(rb"/Type /Page\b", shown.pdf(format="A4"))) >= shown.locator("section").count()
