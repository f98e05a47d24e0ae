"""The tables that come with a model from elsewhere."""

import pandas as pd
import pytest

from histoaudit.core.errors import InputError
from histoaudit.study.own_scores import read_closed_scores, read_own_scores
from histoaudit.study.tables import read_table
from histoaudit.study.training_patients import seen_in_training

SLIDES = pd.DataFrame({"slide": ["scans/he_a.svs", "scans/he_b.svs", "scans/3.svs"], "patient": ["P-01", "P-02", "7"]})
SLIDES["path"] = "/lab/" + SLIDES["slide"]


@pytest.fixture
def written(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return write


def seen(path):
    return seen_in_training(read_table(path, ["patient"], []), "patient", SLIDES["patient"], SLIDES["path"])


def test_training_patients_match_in_any_case_and_others_are_others(written):
    assert seen(written("Patient\np-02\nP-11\n3\n70\n7.0\n")) == ["7", "P-02"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("P01", "punctuation"),
        ("p_1", "punctuation"),
        ("007", "zeros"),
        ("he_a", "is a slide"),
        ("x.ndpi", "is a slide"),
    ],
)
def test_a_training_list_that_names_patients_another_way_is_not_taken_for_no_overlap(written, name, cause):
    with pytest.raises(InputError, match=f"table.csv, line 3: '{name}'.*{cause}"):
        seen(written(f"patient\nP-02\n{name}\n"))


def test_a_tiles_corner_with_a_thousands_separator_is_not_read_as_a_decimal(written):
    table = "slide;x;y;score\nhe_a;0;{};0,125\nhe_b.svs;224;0;0,9\nscans/3.svs;0;448;4E-05\n"

    own = read_own_scores(written(table.format("1120")), SLIDES, False)

    assert own[["y", "own_score"]].to_numpy().tolist() == [[1120, 0.125], [0, 0.9], [448, 4e-5]]
    with pytest.raises(InputError, match=r"line 2: 'y' is '1\.120'"):
        read_own_scores(written(table.format("1.120")), SLIDES, False)


def test_a_closed_products_image_may_repeat_but_not_with_another_score(written):
    table = "image,score\nC:\\out\\TAB.png,0.25\ntcd.png,\ntab.png,{}\n"

    assert read_closed_scores(written(table.format(0.25)), False).to_numpy().tolist() == [["tab", 0.25]]
    with pytest.raises(InputError, match="line 4: gives tab a second score"):
        read_closed_scores(written(table.format(0.5)), False)


def test_the_end_of_a_very_long_line_is_not_read_as_a_row(written):
    with pytest.raises(InputError, match="has a line of over"):
        read_table(written("patient" + ",note" * 20 + "\na" + ("," + "x" * 60_000) * 20 + "\n"), ["patient"], [])
