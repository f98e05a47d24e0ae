import os
import re
import subprocess
from html.parser import HTMLParser

from tests.support.cohorts import HOSTILE_SITE
from tests.support.needs import program

QUIET_BROWSER = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr"
)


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


def test_users_text_stays_text_in_a_browser(small_run, tmp_path):
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [program("chromium"), *QUIET_BROWSER.split(), *as_root, f"--user-data-dir={tmp_path}", "--dump-dom"]

    shown = subprocess.run(
        [*command, small_run.report.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )

    page = Page(shown.stdout)
    assert HOSTILE_SITE in page.text
    assert not [tag for tag, attrs in page.tags if tag == "script" or "onerror" in attrs]
    assert not re.findall(r".*CONSOLE.*", shown.stderr)
