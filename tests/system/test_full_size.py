"""The demo and the real cohort. These take minutes."""

import json

import pytest

from histoaudit.api import run_study
from histoaudit.phantom.lung_cohort import write_lung_cohort
from tests.support.needs import ROOT, histoaudit, shared

pytestmark = pytest.mark.slow


def test_the_demo_reaches_its_three_verdicts(tmp_path):
    done = histoaudit("demo", "--out", tmp_path)

    assert done.returncode == 0, done.stderr
    verdicts = {each["task"]: each["verdict"] for each in json.loads((tmp_path / "audit.json").read_text())["audits"]}
    assert verdicts == {"tumour": "trustworthy", "mutation": "deceptive", "noise": "not_predictive"}


def test_the_breast_study_runs_every_check_and_convicts_nobody(tmp_path):
    shared("breast")

    (audit,) = run_study(ROOT / "examples" / "breast.yaml", tmp_path).audits

    unweighted = next(row for row in audit.performance if (row.cohort, row.level) == ("internal", "tile_unweighted"))
    assert unweighted.auroc.value >= 0.92
    assert {"transfer", "confounder", "feature"} <= {check.kind for check in audit.checks if check.skill_lost}
    assert audit.verdict in ("trustworthy", "inconclusive")


@pytest.mark.parametrize("seed", [0, 1])
def test_resnet_18_reaches_the_papers_three_conclusions(seed, tmp_path):
    run = run_study(write_lung_cohort(tmp_path / "cohort", seed, one_network=True), tmp_path)

    conclusions = [task.reproductions[0].conclusion for task in run.result.paper]
    assert conclusions == ["deceptive", "partially_trustworthy", "trustworthy"]
