"""`histoaudit scores` and `audit_scores`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import recall_score, roc_auc_score

from histoaudit.api import InputError, audit_scores
from tests.support.cohorts import HOSTILE_SITE, scored_cohort
from tests.support.needs import histoaudit, shared

COLUMNS = {"patient": "patient", "label": "label", "score": "score", "attributes": ["site"]}
TRUTH = {"region_truth": "lcm", "region": "region"}
CBIOPORTAL = "molecular/cbioportal_luad_data_clinical_sample.txt"


def table_of(seed=0, **model):
    table = scored_cohort(seed, **model).rename(columns={"attribute:site": "site"})
    return table[["patient", "label", "score", "site"]].astype({"label": int})


def regions_of(seed, reads_regions=True, prefix="p"):
    """Twelve regions a patient. In a third of the patients, five differ from the patient's label."""
    rng = np.random.default_rng(seed)
    patient, place = np.divmod(np.arange(12 * 150), 12)
    label = patient % 2
    truth = label ^ ((patient % 3 == 0) & (place < 5))
    score = 2.0 * (truth if reads_regions else label) + rng.standard_normal(len(label))
    names = [f"{prefix}{number}" for number in patient]
    return pd.DataFrame(
        {"patient": names, "label": label, "lcm": truth, "score": score, "site": patient % 5, "region": place}
    )


def published(name, target, **options):
    path = shared(f"scores/{name}") if isinstance(name, str) else name
    return audit_scores(path, patient="Patient ID", label=target, score=f"P_{target}", **options)


def test_every_published_auroc_is_reproduced_to_three_decimals():
    expected = pd.read_csv(shared("scores/published_auroc_by_stratum.csv"))
    burden = pd.read_csv(shared(CBIOPORTAL), sep="\t", skiprows=4).dropna(subset="TMB_NONSYNONYMOUS")
    burden["tmb"] = np.where(burden["TMB_NONSYNONYMOUS"] > 10, "H", "L")
    compared = 0
    for (name, target), rows in expected.groupby(["scores_file", "target"]):
        join = {"join": burden} if "tmb" in set(rows["covariate"]) else {}
        result = published(name, target, explains=sorted(set(rows["covariate"])), **join)
        spelt = {"0": "WT", "0.0": "WT", "1": "MUT", "1.0": "MUT"}
        found = {
            (each.attribute, spelt.get(row.value, row.value)): row for each in result.attributes for row in each.strata
        }
        for row in rows.itertuples():
            ours = found[row.covariate, row.stratum]
            assert (ours.count, ours.positives) == (row.n, row.n_positive), row
            if np.isnan(row.auroc_published):
                assert ours.auroc is None
            else:
                assert ours.auroc.value == pytest.approx(row.auroc_published, abs=0.0005 + 1e-9), row
                compared += 1
    assert compared == 275


def test_braf_is_predicted_through_msi_but_msi_not_through_braf():
    braf = published("tcga_colon_CTransPath_CLAM.csv", "BRAF", attributes=["MSI"], fold="BRAF_fold_idx")
    msi = published("tcga_colon_CTransPath_CLAM.csv", "MSI", attributes=["BRAF"], fold="MSI_fold_idx")

    found = [
        (each.outcome, round(each.reference_auroc, 2), round(each.challenged_auroc, 2))
        for result in (braf, msi)
        for each in result.checks
        if each.kind == "confounder"
    ]
    assert found == [("fail", 0.76, 0.60), ("pass", 0.89, 0.84)]
    assert (braf.verdict, msi.verdict) == ("deceptive", "inconclusive")
    assert [each.subject for each in braf.undeclared] == ["site"]


def test_the_command_joins_a_clinical_table_and_writes_its_files(tmp_path):
    options = [
        "--patient",
        "Patient ID",
        "--label",
        "TP53",
        "--score",
        "P_TP53",
        "--fold",
        "TP53_fold_idx",
        "--threshold",
        0.5,
    ]
    options += [
        "--join",
        shared(CBIOPORTAL),
        "--join-on",
        "SAMPLE_ID",
        "--attribute",
        "TMB_NONSYNONYMOUS",
        "--attribute",
        "site",
    ]
    options += ["--external", shared("scores/cptac_luad_CTransPath_CLAM.csv"), "--require", "trustworthy"]

    done = histoaudit("scores", shared("scores/tcga_luad_CTransPath_CLAM.csv"), *options, "--out", tmp_path)

    assert done.returncode == 3, done.stderr
    (result,) = json.loads((tmp_path / "audit.json").read_text())["audits"]
    assert {"TMB_NONSYNONYMOUS", "site", "cptac_luad_CTransPath_CLAM"} <= {
        each["subject"] for each in result["checks"] if each["skill_lost"]
    }
    assert "The join matched" in done.stdout
    assert len(pd.read_parquet(tmp_path / "scores.parquet")) == 461 + 106
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Missing:", "Not tested", "Performance by site", "your threshold of 0.5"))


def test_scores_needs_only_the_base_install(tmp_path):
    table_of().assign(site=HOSTILE_SITE).to_csv(tmp_path / "t.csv", index=False)
    extras = "torch prefect numba openslide imagecodecs shapely skimage tifffile minio defusedxml simplejpeg"
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({extras.split()})); from histoaudit.cli.main import main; main()"
    )
    options = ["--patient", "patient", "--label", "label", "--score", "score", "--attribute", "site", "--out", tmp_path]

    done = subprocess.run(
        [sys.executable, "-c", script, "scores", tmp_path / "t.csv", *options], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert HOSTILE_SITE not in (page := (tmp_path / "report.html").read_text())
    assert "&lt;img src=x" in page


def test_slide_scores_never_earn_trustworthy_but_region_truth_can():
    complete = {
        **COLUMNS,
        "trained_on": pd.DataFrame({"patient": ["someone else"]}),
        "external": regions_of(1, prefix="x"),
    }

    by_slide = audit_scores(regions_of(0), **complete)
    by_region = audit_scores(regions_of(0), **TRUTH, **complete)
    shortcut = audit_scores(regions_of(0, reads_regions=False), **TRUTH, **complete)
    circular = audit_scores(regions_of(0), **TRUTH, **complete | {"label": "lcm"})

    assert (by_slide.verdict, by_slide.reason_code) == ("inconclusive", "mechanism_untested")
    assert by_region.verdict == "trustworthy"
    assert (shortcut.verdict, shortcut.reason_code) == ("deceptive", "does_not_localise")
    assert (circular.verdict, circular.reason_code) == ("inconclusive", "mechanism_untested")


def test_rows_of_one_region_count_once_and_untested_rows_not_at_all():
    regions = regions_of(0)
    padded = pd.concat([regions, regions[::2], regions[::2], regions.assign(lcm="NA", region="NA")])

    first, second = (
        next(each for each in audit_scores(table, **TRUTH, **COLUMNS).checks if each.kind == "region")
        for table in (regions, padded)
    )

    assert first.skill_lost.low == pytest.approx(second.skill_lost.low)


def test_a_single_fold_excuses_no_training_patient():
    table = table_of().assign(split="test")

    assert audit_scores(table, fold="split", trained_on=table, **COLUMNS).reason_code == "leakage"
    assert any("assumed" in item for item in audit_scores(table, fold="split", **COLUMNS).not_tested)


@pytest.mark.parametrize(
    "lacking", [{"label": np.nan}, {"score": lambda table: table["score"].where(table["region"] < 3)}]
)
def test_an_external_cohort_without_its_results_still_holds_back_the_verdict(lacking):
    cohorts = {"good": regions_of(1, prefix="x"), "other": regions_of(2, prefix="y").assign(**lacking)}

    result = audit_scores(
        regions_of(0), trained_on=pd.DataFrame({"patient": ["z"]}), external=cohorts, **TRUTH, **COLUMNS
    )

    assert (result.verdict, "'other'" in result.reason) == ("inconclusive", True)


def noisy_tiles(wrong_slides):
    """An honest model whose single tiles say little: 200 patients, each with two slides of 100 tiles."""
    rng = np.random.default_rng(0)
    slide = np.repeat(np.arange(400), 100)
    truth = slide // 2 % 2
    label = truth ^ np.isin(slide, np.arange(wrong_slides) * 14)
    return pd.DataFrame(
        {
            "patient": slide // 2,
            "slide": slide,
            "label": label,
            "score": rng.normal(0.25 * truth),
            "site": slide // 2 % 3,
        }
    )


@pytest.mark.parametrize("wrong_slides", [1, 25])
def test_mislabelled_slides_neither_convict_a_model_nor_hide_its_skill(wrong_slides):
    result = audit_scores(noisy_tiles(wrong_slides), slide="slide", **COLUMNS)

    assert (result.unit, result.verdict) == ("slide", "inconclusive")
    assert result.auroc.value > 0.8


def test_one_mixed_patient_does_not_make_a_model_not_predictive():
    assert audit_scores(noisy_tiles(1), **COLUMNS).reason_code == "mixed_labels"


@pytest.mark.parametrize(
    "spelling", ["plus and minus", "ages up to >89", "one large site and many small", "tiny scores"]
)
def test_a_shortcut_is_caught_however_its_columns_are_written(spelling):
    rng = np.random.default_rng(0)
    row = np.arange(300)
    marked = row % 2 == 1
    label, scale = marked ^ (rng.random(300) < 0.15), 1e-14 if spelling == "tiny scores" else 1
    site = np.where(marked, "+", "-")
    if spelling == "ages up to >89":
        site = np.where(row == 1, ">89", (40 + 25 * marked + rng.uniform(0, 24, 300)).round(2).astype(str))
    if spelling == "one large site and many small":
        site = np.where(row < 160, "large", [f"small {number // 14}{number % 2}" for number in row])
        label, marked = np.where(row < 160, rng.random(300) < 0.5, marked), np.where(row < 160, 0.5, marked)
    table = pd.DataFrame({"patient": row, "label": label, "score": scale * rng.normal(marked, 0.1), "site": site})

    assert audit_scores(table, **COLUMNS).verdict == "deceptive"


def test_training_patients_are_looked_for_and_their_absence_is_an_assumption():
    table = table_of()

    leaked = audit_scores(table, trained_on=table[["patient"]][:3].map(str.upper), **COLUMNS)

    assert (leaked.reason_code, "on 3 of the patients" in leaked.reason) == ("leakage", True)
    assert any("assumed" in item for item in audit_scores(table, **COLUMNS).not_tested)
    assert not any(
        "assumed" in item for item in audit_scores(table.assign(k=table.index % 3), fold="k", **COLUMNS).not_tested
    )


def test_scores_are_never_flipped_unless_declared():
    table = table_of()
    plain = audit_scores(table, threshold=0.4, **COLUMNS)
    mirrored = table.assign(score=-table["score"])

    declared = audit_scores(mirrored, lower_is_positive=True, threshold=-0.4, **COLUMNS)

    assert audit_scores(mirrored, **COLUMNS).reason_code == "scores_reversed"
    assert (declared.auroc, declared.performance) == (plain.auroc, plain.performance)


def test_each_stratum_has_scikit_learns_metrics_at_the_users_threshold():
    table = table_of().round({"score": 1})

    (profile,) = audit_scores(table, threshold=0.7, **COLUMNS).attributes

    assert [row.value for row in profile.strata] == sorted(set(table["site"]))
    for row in profile.strata:
        part = table[table["site"] == row.value]
        recalls = recall_score(part["label"], part["score"] >= 0.7, average=None)
        assert row.auroc.value == pytest.approx(roc_auc_score(part["label"], part["score"]))
        assert [row.specificity.value, row.sensitivity.value] == pytest.approx(recalls)
    assert audit_scores(table, **COLUMNS).performance[0].sensitivity is None


@pytest.mark.parametrize("how", ["median", "mean", "max"])
def test_tiles_become_slides_and_slides_patients(how):
    rng = np.random.default_rng(0)
    tiles = table_of().sample(2000, replace=True, random_state=0).reset_index(drop=True)
    tiles = tiles.assign(slide=rng.integers(2, size=2000), score=tiles["score"] + rng.standard_normal(2000))
    expected = (
        tiles.groupby(["patient", "label", "slide"])["score"]
        .agg(how)
        .groupby(["patient", "label"])
        .agg(how)
        .reset_index()
    )

    result = audit_scores(tiles, slide="slide", aggregate=how, **COLUMNS)

    assert result.auroc.value == pytest.approx(roc_auc_score(expected["label"], expected["score"]))
    assert [row.count for row in result.performance if row.level == "slide"] == [
        len(tiles.groupby(["patient", "slide"]))
    ]


@settings(max_examples=12)
@given(st.integers(0, 1000), st.sampled_from(["label", "lcm"]), st.integers(2, 4))
def test_order_names_and_repeated_tiles_change_no_interval(seed, label, repeats):
    tiles = regions_of(seed).round({"score": 1})
    names = dict(zip(tiles["patient"].unique(), np.random.default_rng(seed).permutation(150), strict=True))
    disguised = pd.concat([tiles.assign(patient=tiles["patient"].map(names))] * repeats).sample(
        frac=1, random_state=seed
    )

    first, second = (audit_scores(table, **COLUMNS | {"label": label}) for table in (tiles, disguised))

    def numbers(result):
        intervals = [result.auroc, *(each.skill_lost for each in result.checks if each.skill_lost)]
        return [number for each in intervals for number in (each.value, each.low, each.high)] + [
            each.leak_p or 0 for each in result.checks
        ]

    assert first.reason == second.reason
    assert numbers(first) == pytest.approx(numbers(second), abs=1e-9)


def test_missing_results_are_counted_and_too_many_stop_the_audit():
    table = table_of(patients=200).astype({"label": object, "score": object})
    table.loc[:9, "label"], table.loc[10:19, "score"], table.loc[20:24, "site"] = "NA", "", "[Not Available]"

    result = audit_scores(table, **COLUMNS)
    table.loc[10:39, "score"] = "NaN"

    assert result.patients == 180
    assert [note.rpartition(": ")[2] for note in result.notes] == ["10.", "10.", "10.", "5."]
    assert audit_scores(table, **COLUMNS).reason_code == "missing_scores"


def test_a_join_reports_both_sides_and_never_picks_between_two_values():
    table = table_of()
    clinical = pd.concat([table[5:], table[5:7].assign(site="elsewhere"), table[:1].assign(patient="unscored")])

    result = audit_scores(table.drop(columns="site"), join=clinical[["patient", "site"]], **COLUMNS)

    assert "matched 175 patients; 5 with scores are not in the joined table, and 1 in it" in result.notes[0]
    assert result.notes[1].endswith("disagree on 'site', taken as missing: 2.")
    assert result.notes[2] == "Patients without 'site', left out of its check: 7."


@pytest.mark.parametrize("saved", ["parquet", "csv", "european"])
def test_a_file_gives_what_its_data_frame_does(tmp_path, saved):
    table, path = table_of().astype({"label": float}), tmp_path / f"t.{saved}"
    if saved == "parquet":
        table.to_parquet(path)
    else:
        table.to_csv(
            path, index=False, **({"sep": ";", "decimal": ",", "encoding": "utf-8-sig"} if saved == "european" else {})
        )

    assert audit_scores(path, **COLUMNS).checks == audit_scores(table.set_index(["patient", "site"]), **COLUMNS).checks


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"label": lambda table: table["score"]}, {}, "Survival and regression"),
        ({"label": lambda table: table["site"]}, {}, "goes against the rest"),
        ({"label": 1}, {}, "one class only"),
        ({"score": "high"}, {}, "line 1: 'score' is 'high'"),
        ({"score": np.inf}, {}, "not a finite number"),
        ({"patient": None}, {}, "'patient' is empty"),
        ({}, {"attributes": ["sight"]}, "no column 'sight'"),
        ({}, {"external": table_of()}, "more than one cohort"),
        ({}, {"join": pd.DataFrame({"patient": ["x"]})}, "shares no patient"),
        ({"k": ""}, {"fold": "k"}, "has a score but no 'k'"),
        ({}, {"label_error": 5}, "label_error"),
        ({"patient": [*range(90)] * 2, "model": ["a"] * 90 + ["b"] * 90}, {}, "more than one 'model'"),
        ({"c": "TCGA"}, {"cohort": "c"}, "no row is internal"),
        ({}, {"cohort": "c", "join": table_of()[:90][["patient"]].assign(c="")}, "no single 'c'"),
        ({"patient": range(180)}, {"trained_on": pd.DataFrame({"patient": ["007"]})}, "leading zeros"),
        ({"lcm": 1}, {"region_truth": "lcm"}, "Name both"),
        ({"lcm": ["1", "0", "failed"] * 60, "region": 1}, TRUTH, "holds 'failed'"),
    ],
)
def test_bad_input_names_its_cause(change, options, message):
    with pytest.raises(InputError, match=message):
        audit_scores(table_of().assign(**change), **COLUMNS | options)


def test_one_of_several_classes_goes_against_the_rest():
    table = table_of().assign(kind=lambda table: np.where(table["label"], "solid", table["site"]))

    result = audit_scores(table, **COLUMNS | {"label": "kind"}, positive="Solid")

    assert (result.auroc, result.negative) == (
        audit_scores(table, **COLUMNS).auroc,
        "site 0 or site 1 or site 2 or site 3",
    )


def test_an_input_is_never_overwritten(tmp_path):
    table_of().to_parquet(tmp_path / "scores.parquet")
    with pytest.raises(InputError, match="overwritten"):
        audit_scores(tmp_path / "scores.parquet", out=tmp_path, **COLUMNS)
