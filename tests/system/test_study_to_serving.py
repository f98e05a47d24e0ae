"""From a study to a prediction by the command line alone, through a gateway that is set to TorchServe."""

import json

import pandas as pd
import pytest
import yaml

from histoaudit.phantom.files import write_svs
from tests.support.bags import write_timm_encoder
from tests.support.cohorts import phantom_pixels
from tests.support.gateway import TENANT, running_gateway
from tests.support.needs import histoaudit
from tests.support.torchserve import on_free_ports, torchserve

PATIENTS = 24


def write_study(folder):
    write_timm_encoder(folder / "study/encoder")
    pixels = phantom_pixels()
    for number in range(PATIENTS):
        write_svs(folder / f"{number}.svs", pixels[64:192, 64 + number : 192 + number], 1.0)
    rows = [{"slide": f"../{each}.svs", "patient": f"p{each}", "grade": each % 2} for each in range(PATIENTS)]
    pd.DataFrame(rows).to_csv(folder / "study/slides.csv", index=False)
    spec = {
        "slides": "slides.csv",
        "tiles": {"size_px": 64, "mpp": 1.0},
        "models": [{"name": "tiny", "encoder": "encoder", "training": {"epochs": 1}}],
        "folds": 2,
        "sampling": {"bag_tiles": 2, "masking_tiles": 1},
        "tasks": {"grade": {"label": {"from": "slides", "column": "grade"}}},
    }
    (path := folder / "study/study.yaml").write_text(yaml.safe_dump(spec))
    return path


@pytest.mark.slow
def test_a_study_runs_without_torchserve_and_its_registered_model_scores_only_through_it(tmp_path):
    study, folder, out = write_study(tmp_path), tmp_path / "ts", tmp_path / "out"
    with running_gateway(tmp_path, {"HISTOAUDIT_TORCHSERVE": str(folder)}) as gateway:
        registry = {"HISTOAUDIT_STORE": gateway.env["HISTOAUDIT_STORE"], "HISTOAUDIT_TENANT": TENANT}
        server = ["--server", gateway.address, "--tls-dir", gateway.certificates.caller("administer", TENANT)]

        def ending_with(status, *arguments):
            done = histoaudit(*arguments, env=registry)
            assert done.returncode == status, done.stdout + done.stderr
            return done.stdout + done.stderr

        def predict(number, where):
            return ["predict", tmp_path / f"{number}.svs", "--model", "new", "--out", tmp_path / where]

        ran = ending_with(3, *server, "run", study, "--out", out, "--require", "trustworthy")
        assert f"on {PATIENTS} patients" in ran
        ending_with(0, *server, "models", "register", out, "--name", "new")
        ending_with(0, *server, "models", "allow", "new", "--scoring", "--reason", "A test.")
        write_svs(tmp_path / "99.svs", phantom_pixels(1), 1.0)
        ending_with(0, "models", "export", "new", "--out", folder)
        on_free_ports(folder)
        assert "torchserve_unavailable" in ending_with(1, *server, *predict(99, "down"))
        with torchserve(folder):
            ending_with(0, *server, *predict(99, "served"))
    ending_with(0, *predict(99, "own"))

    served, own = (json.loads((tmp_path / each / "99.json").read_text())["score"] for each in ("served", "own"))
    assert served == pytest.approx(own, abs=1e-4)
