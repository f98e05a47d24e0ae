import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from histoaudit.api import check_study
from histoaudit.core.errors import InputError
from histoaudit.core.recipes import TileRecipe, TrainingRecipe
from histoaudit.core.results import KEPT
from histoaudit.core.stages import Manifest
from histoaudit.flows.dataset import build_dataset
from histoaudit.flows.tiling_step import TiledCohort, TiledSlide
from histoaudit.preflight import cost, power
from histoaudit.study.loading import load_study
from tests.support.cohorts import HOSTILE_SITE
from tests.support.drawings import asap_xml, geojson, square
from tests.support.needs import histoaudit
from tests.support.slides import skin, write_mirax

TUMOUR = {"label": {"from": "annotation", "positive": "Tumor"}}
DRIVER = {"label": {"from": "slides", "column": "driver"}, "attributes": ["site"], "relies_on": "nuclei"}


def cohort(folder, patients, tasks, external=0, **more):
    """Tissue on the left half of each slide, with a tumour in it. The label goes with the site, but not wholly."""
    rng, rows = np.random.default_rng(0), []
    for number in range(patients + external):
        pixels = np.full((64, 128, 3), 250, np.uint8)
        pixels[:, :64] = rng.integers(60, 200, (64, 64, 3))
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.json").write_text(geojson([("Tumor", square(0, 0, 32))]))
        site, cohort_name = "AB"[(number + (number % 10 < 2)) % 2], "" if number < patients else "far"
        rows.append((f"{number}.png", f"p{number}", 0.5, f"{number}.json", number % 2, site, cohort_name))
    columns = ["slide", "patient", "mpp", "annotation", "driver", "site", "cohort"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "slides.csv", index=False)
    study = {"slides": "slides.csv", "tiles": {"size_px": 16}, "models": "shufflenet_v2", "tasks": tasks}
    (folder / "study.yaml").write_text(yaml.safe_dump(study | more))
    return folder / "study.yaml"


def edit_table(folder, **cells):
    table = pd.read_csv(folder / "slides.csv", dtype=str)
    for column, by_row in cells.items():
        for row, value in by_row.items():
            table.loc[row, column] = value
    table.to_csv(folder / "slides.csv", index=False)


def test_every_problem_is_listed_at_once_with_its_file_and_line(tmp_path):
    study = cohort(tmp_path, 30, {"t": TUMOUR, "u": DRIVER | {"attributes": ["scaner_id"]}})
    edit_table(tmp_path, slide={0: "gone.png", 1: "lost.png"}, patient={2: "", 3: "NA"}, mpp={4: "big", 5: ""})
    (tmp_path / "6.png").write_bytes(b"cut short")
    (tmp_path / "7.json").write_text("{")
    (tmp_path / "8.json").write_text(asap_xml([("Tumour", square(0, 0, 32))]))
    (tmp_path / "9.json").write_text(geojson([("Tumor", square(90, 0, 32))]))
    shutil.copy(tmp_path / "10.png", tmp_path / "11.png")

    done = histoaudit("check", study, "--out", tmp_path / "out")

    assert done.returncode == 2
    expected = [
        "line 2: ",
        "line 3: ",
        "line 4: 'patient' is empty",
        "line 5: 'NA' names no patient",
        "line 6: 'mpp' is 'big'",
        "5.png: states no pixel size",
        "6.png: is not a slide",
        "7.json: is not QuPath's",
        "8.json: outlines of class 'Tumour'",
        "9.json: its outlines miss the tissue",
        "11.png: is a copy of 10.png",
        "task 'u'",
    ]
    assert [each for each in expected if each not in done.stderr] == []
    assert len(json.loads((tmp_path / "out" / "check.json").read_text())["problems"]) == len(expected)
    assert (tmp_path / "out" / "check.html").read_text().count(">misses<") == 1
    with pytest.raises(InputError, match=r"(?s)line 4.*line 2.*7\.json.*Tumour"):
        load_study(study)


def test_a_study_that_cannot_be_read_at_all_is_one_problem(tmp_path):
    (problem,) = check_study(tmp_path / "absent.yaml", tmp_path).problems
    assert "absent.yaml: no such file" in problem.message


def test_a_slide_of_several_files_is_a_copy_only_if_its_pixels_are(tmp_path):
    study = cohort(tmp_path, 12, {"t": DRIVER}, folds=2)
    for number, left in enumerate((1000, 1010, 1000)):
        write_mirax(tmp_path / f"{number}.mrxs", skin(128, 128, (left, 1900)))
    edit_table(tmp_path, slide={number: f"{number}.mrxs" for number in range(3)})

    (problem,) = check_study(study).problems

    assert "2.mrxs: is a copy of 0.mrxs" in problem.message


def powers(outlook):
    return {(check.kind, check.subject): check for check in outlook.checks}


def test_a_large_cohort_could_be_trustworthy_and_could_convict(tmp_path):
    result = check_study(cohort(tmp_path, 180, {"t": DRIVER}, external=80))

    (task,) = result.tasks
    assert (result.problems, task.best_verdict, task.tested_patients) == ([], "trustworthy", 180)
    assert task.honest_trustworthy > 0.7
    assert min(powers(task)[key].shortcut_fails for key in (("transfer", "far"), ("confounder", "site"))) > 0.8
    counted = {(row.cohort, row.site, row.label): row.patients for row in task.counts}
    assert (counted["internal", "", "1"], counted["internal", "B", "1"], counted["far", "", "1"]) == (90, 72, 40)
    assert result.cost.tiles == pytest.approx(260 * 16, rel=0.15)
    assert result.cost.seconds > 0


def test_what_holds_a_verdict_back_is_named_before_the_run(tmp_path):
    study = cohort(tmp_path, 40, {"t": DRIVER}, tiles={"size_px": 16, "mpp": 2})
    edit_table(tmp_path, site={row: "AB"[row % 2] for row in range(40)})

    (task,) = check_study(study).tasks

    assert task.best_verdict == "inconclusive"
    assert "No external cohort" in powers(task)["transfer", ""].cannot_run
    assert "cannot be separated" in powers(task)["confounder", "site"].cannot_run
    assert "No masks of nuclei" in powers(task)["feature", "nuclei"].cannot_run


def test_it_foresees_the_runs_own_patients_checks_and_tiles(small_study, small_run, tmp_path):
    result = check_study(small_study, tmp_path)

    (problem,) = result.problems
    assert small_run.result.excluded_slides[0].slide in problem.message
    for outlook, audit in zip(result.tasks, small_run.audits, strict=True):
        assert outlook.tested_patients == audit.patients
        assert {key: bool(check.cannot_run) for key, check in powers(outlook).items()} == {
            (check.kind, check.subject): check.outcome == "not_run"
            for check in audit.checks
            if check.kind != "nuisance"
        }
    kept = sum(count.tiles for count in small_run.result.data[0].tile_counts if count.status == KEPT)
    assert result.cost.tiles == pytest.approx(kept, rel=0.25)
    assert HOSTILE_SITE not in (page := (tmp_path / "check.html").read_text())
    assert page.count("<path d=") == result.slides - 1


def test_a_join_and_a_mapping_make_a_labs_own_files_a_study(tmp_path):
    mapping = {"classes": {"Tumor": "_0"}, "holes": "_2", "ignore": "note"}
    task = {"label": {"from": "slides", "column": "Stage", "positive": "late"}, "within": "Tumor"}
    study = cohort(tmp_path, 24, {"t": task}, annotations=mapping, join={"table": "clinic.xlsx", "on": "Case"})
    (tmp_path / "0.json").write_text(
        asap_xml([("_0", square(0, 0, 64)), ("_2", square(0, 0, 32)), ("note", square(0, 0, 9))])
    )
    clinic = pd.DataFrame({"Case": [f"P{number}" for number in range(2, 27)], "Stage": ["early"] * 12 + ["Late"] * 13})
    clinic.to_excel(tmp_path / "clinic.xlsx", index=False)

    result = check_study(study)

    assert result.problems == []
    assert "22 slides matched, 2 have no row there, and 3 of its 25 rows have no slide" in result.notes[0]
    assert [row.patients for row in result.tasks[0].counts if not row.site] == [12, 10]
    assert load_study(study).outlines[str(tmp_path / "0.json")].areas["Tumor"].area == 64**2 - 32**2


def test_a_run_names_outlines_on_glass_and_lesions_smaller_than_a_tile(tmp_path):
    path = cohort(tmp_path, 12, {"t": TUMOUR}, folds=2)
    (tmp_path / "0.json").write_text(geojson([("Tumor", square(90, 0, 32))]))
    (tmp_path / "1.json").write_text(geojson([("Tumor", square(4, 4, 9))]))
    study, (y, x) = load_study(path), np.indices((4, 8)).reshape(2, -1) * 16
    grid = pd.DataFrame({"x": x, "y": y, "status": np.where(x < 64, KEPT, "background")})
    facts = {"width_px": 128, "height_px": 64, "side_level0_px": 16, "measures": {}}
    manifest = Manifest(
        stage="tiling", version=0, inputs={"slide": ""}, parameters={}, objects={"tiles": ""}, summary=facts
    )
    slides = [
        mock.Mock(TiledSlide, row=row, key="", manifest=manifest, grid=grid) for row in study.slides.to_dict("records")
    ]

    dataset = build_dataset(study, TiledCohort(TileRecipe(), slides, []), "t")

    assert "Slides whose outlines all miss the tissue, taken as not annotated: '0.png'." in dataset.summary.notes
    assert "Slides whose positive outlines hold no whole tile: '1.png'." in dataset.summary.notes
    assert "0.png" not in set(dataset.labelled["slide"])
    with pytest.raises(InputError, match=r"no usable internal tile is 'Tumor'.*smaller tiles may help"):
        build_dataset(
            study, TiledCohort(TileRecipe(), [each for each in slides if each.row["slide"] == "1.png"], []), "t"
        )


def test_each_model_is_foreseen_on_its_own_tiles_and_by_what_is_known_of_its_training(tmp_path):
    known = {"closed": "theirs.csv", "output": "logit", "size_px": 16, "trained_on": "none"}
    models = [
        known | {"name": "known"},
        known | {"name": "twin"},
        known | {"name": "unknown", "trained_on": "unknown"},
        known | {"name": "coarse", "mpp": 2},
        known | {"name": "leaky", "trained_on": "seen.csv"},
    ]
    (tmp_path / "seen.csv").write_text("patient\np3\n")
    # No slide holds a tile of the study's size, and no such folds could be made. These models need neither.
    study = cohort(tmp_path, 80, {"t": DRIVER}, external=40, models=models, tiles={}, folds={"whole": "mpp"})

    with mock.patch.object(power, "SIMULATIONS", (2, 2)):
        result = check_study(study)

    assert [each.reason_code for each in result.problems] == ["leakage"]
    assert [(each.models, each.best_verdict) for each in result.tasks] == [
        (["known", "twin"], "trustworthy"),
        (["unknown"], "inconclusive"),
        (["coarse"], "inconclusive"),
        (["leaky"], "inconclusive"),
    ]
    assert [text[:29] for text in result.tasks[1].missing] == ["The list of training patients"]
    assert "No masks of nuclei" in powers(result.tasks[2])["feature", "nuclei"].cannot_run
    assert [each.tiles for each in result.tasks] == pytest.approx([120 * 16, 120 * 16, 120, 120 * 16], rel=0.15)
    assert result.cost.tiles == pytest.approx(120 * 17, rel=0.15)


def test_the_cost_counts_every_validation_of_a_long_epoch():
    # 1,000 batches an epoch: five validations on the way and one at its end, of 16,000 tiles each.
    passes = cost.training_passes(TrainingRecipe(epochs=1), 80_000)

    assert passes == pytest.approx(64_000 * cost.TRAINING_PASSES + 6 * 16_000)
