"""Results for sharing. A whole study's, with its figures, are tested with the paper's."""

import json
import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import audit_scores
from histoaudit.core.store import digest_of
from histoaudit.report.sharing import Pseudonyms
from tests.support.cohorts import scored_cohort
from tests.support.sharing import everything_in

MARKER = "Zq7marker"
OPTIONS = {"patient": "patient", "label": "label", "score": "score"}


def names_of(**names):
    return Pseudonyms(lambda kind, value: digest_of([kind, value]), names)


def cohort(seed, name):
    table = scored_cohort(seed, patients=60, biology=2, cohort=name).rename(columns={"attribute:site": "site"})
    return table.drop(columns=["cohort", "fold"]).astype({"label": int})


@pytest.fixture
def audited(tmp_path):
    """The marker is in both files' names, in every id, and in an attribute that holds ids."""
    paths = [tmp_path / f"{MARKER} {name}.csv" for name in ("here", "there")]
    for seed, path in enumerate(paths):
        table = cohort(seed, f"{MARKER}{seed}")
        table.assign(slide=f"{MARKER}.svs", relative=table["patient"][table.index % 2].to_numpy()).to_csv(path)
    options = {"slide": "slide", "attributes": ["site", "relative"], "external": paths[1]}
    audit_scores(paths[0], **OPTIONS, **options, out=tmp_path / "out", share=True)
    return tmp_path / "out"


def test_a_marker_in_ids_and_file_names_is_in_no_shared_file(audited):
    own, shared = (json.loads((folder / "audit.json").read_text()) for folder in (audited, audited / "shared"))
    text = everything_in(audited / "shared")

    assert MARKER in (audited / "report.html").read_text()
    assert MARKER.lower() not in text.lower()
    assert not [each for each in own["inputs"] if each["sha256"] in text]
    assert "For sharing" in text
    for field in ("verdict", "auroc", "patients", "thresholds"):
        assert shared["audits"][0][field] == own["audits"][0][field]


def test_the_owners_lookup_leads_back_to_every_score_but_the_order_of_rows_does_not(audited):
    own, shared = (pd.read_parquet(folder / "scores.parquet") for folder in (audited, audited / "shared"))
    lookup = pd.read_csv(audited / "shared_lookup.csv", index_col="pseudonym")["name"]

    assert dict(zip(shared["patient"].map(lookup), shared["score"], strict=True)) == dict(
        zip(own["patient"], own["score"], strict=True)
    )
    assert shared["patient"].is_monotonic_increasing
    assert all(re.fullmatch(r"patient-[0-9a-f]{16}", each) for each in shared["patient"])


def test_numbered_patients_are_replaced_while_grades_and_counts_stay(tmp_path):
    table = cohort(0, "").assign(patient=range(1, 61), grade=[1, 2, 3] * 20)

    own = audit_scores(table, **OPTIONS, attributes=["grade"], out=tmp_path, share=True)

    assert json.loads((tmp_path / "shared/audit.json").read_text())["audits"] == [own.model_dump(mode="json")]
    assert pd.read_parquet(tmp_path / "shared/scores.parquet")["patient"].str.startswith("patient-").all()


def test_a_later_run_leaves_no_earlier_verdict_to_be_shared_and_keeps_the_pseudonyms(tmp_path):
    table = cohort(0, "case")
    audit_scores(table, **OPTIONS, out=tmp_path, share=True)
    lookup = (tmp_path / "shared_lookup.csv").read_text()

    later = audit_scores(table.assign(score=table.index % 2), **OPTIONS, out=tmp_path)

    assert json.loads((tmp_path / "shared/audit.json").read_text())["audits"][0]["reason"] == later.reason
    assert (tmp_path / "shared_lookup.csv").read_text() == lookup


@given(st.lists(st.from_regex(r"Q[\w .'/é-]{3,12}7", fullmatch=True), min_size=1), st.sampled_from([", ", "_", "' '"]))
def test_no_name_is_left_in_a_sentence_even_if_one_holds_another(slides, between):
    assert "Q" not in names_of(slide=slides).text(f"Left out: ({between.join(slides)}).")


def test_words_and_numbers_are_replaced_only_where_they_are_names():
    names = names_of(patient=["skin", "12", "S-100"], slide=["7", "scans/Smith_2.svs"])
    skin, seven, smith = names.of("patient", "skin"), names.of("slide", "7"), names.of("slide", "scans/Smith_2.svs")

    assert names.text("12 slides of skin, 7 of S-1001") == "12 slides of skin, 7 of S-1001"
    assert names.text("'skin', '7' and smith_2") == f"'{skin}', '{seven}' and {smith}"
