"""A small slice of `make calibrate`, so that a change to a rule cannot go unnoticed until the full run."""

import pytest

from benchmarks.calibration.publish import PAGE, fill_in
from benchmarks.calibration.scores import SCENARIOS, simulate

ROWS = [(part, name) for part, scenarios in SCENARIOS.items() if part != "coverage" for name in scenarios]


@pytest.mark.parametrize(("part", "name"), [row for row in ROWS if row[1].startswith("honest")])
def test_honest_models_are_rarely_convicted(part, name):
    assert simulate(part, name, patients=400, cohorts=50, seed=1)["deceptive"] <= 2


@pytest.mark.parametrize(("part", "name"), [row for row in ROWS if row[1] == "pure shortcut"])
def test_pure_shortcuts_are_convicted_and_do_not_pass(part, name):
    percentages = simulate(part, name, patients=180, cohorts=50, seed=1)

    assert percentages["deceptive"] >= 90
    assert percentages["pass"] == 0


def test_every_table_has_its_place_in_the_page_and_is_replaced_whole(tmp_path):
    names = [*SCENARIOS, "rivals", "scores targets", "pixels targets", "planted", "honest"]
    page = tmp_path / "page.md"
    page.write_text(PAGE.read_text())

    for text in ("| old |", "| new |"):
        fill_in(dict.fromkeys(names, text), page)

    assert (page.read_text().count("| new |"), page.read_text().count("| old |")) == (len(names), 0)
