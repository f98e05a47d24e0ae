"""The gateway's callers: the Python client, the command line, grpcurl and Node, all over mutual TLS."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from histoaudit.cli.main import main
from histoaudit.client import Gateway
from histoaudit.client.local_files import slide_files, study_files
from histoaudit.client.transfers import download, path_in
from histoaudit.core.errors import HistoauditError, InputError, UnavailableError
from histoaudit.v1 import gateway_pb2 as pb
from tests.support.cohorts import scored_cohort
from tests.support.gateway import MODEL, TENANT
from tests.support.needs import ROOT, program, shared
from tests.support.servers import free_port

SLIDE = "CMU-1-Small-Region"
GUIDE = (ROOT / "docs/client.md").read_text()
COLUMNS = ["--patient", "patient", "--label", "label", "--score", "score", "--attribute", "site"]
MIB = 1 << 20
NODE_REFUSAL = """
import { readFileSync } from "node:fs";
import grpc from "@grpc/grpc-js";
import { call, connect, mutualTls } from "./score.js";
const [address, name, auditor, stranger] = process.argv.slice(2);
const as = (credentials) => connect("protos", address, credentials);
const attempts = await Promise.allSettled([
  call(as(grpc.credentials.createSsl(readFileSync(`${auditor}/ca.crt`))).gateway, "ListModels", {}),
  call(as(mutualTls(auditor)).gateway, "ScoreSlide", { model: "tumour" }),
  call(as(mutualTls(stranger)).operations, "GetOperation", { name }),
]);
console.log(attempts.map(({ reason }) => grpc.status[reason?.code]).join(" "));
"""


def svs():
    return shared(f"slides/{SLIDE}.svs")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def variables(gateway, role="score", tenant=TENANT):
    tls = gateway.certificates.caller(role, tenant)
    return {"SERVER": gateway.address, "TLS": str(tls), "MODEL": MODEL, "SLIDE": str(svs())}


def command(*arguments):
    """In this process, which spares each the imports. Returns the exit status."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
        patch.setattr(sys, "argv", ["histoaudit", *map(str, arguments)])
        patch.setattr("signal.signal", lambda *_: None)
        main()
    return ended.value.code


@pytest.fixture
def remote(gateway, capsys):
    def run(role, *arguments):
        capsys.readouterr()
        status = command(
            "--server", gateway.address, "--tls-dir", gateway.certificates.caller(role, TENANT), *arguments
        )
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="module")
def local(gateway, tmp_path_factory):
    """The real slide by `histoaudit predict`, with no gateway."""
    out = tmp_path_factory.mktemp("local")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HISTOAUDIT_STORE", gateway.env["HISTOAUDIT_STORE"])
        patch.setenv("HISTOAUDIT_TENANT", TENANT)
        assert command("predict", svs(), "--model", MODEL, "--out", out) == 0
    return out


def assert_as_local(local, score, heatmap):
    assert score == pytest.approx(json.loads((local / f"{SLIDE}.json").read_text())["score"], abs=1e-4)
    ours, theirs = (np.asarray(Image.open(each), int) for each in (local / f"{SLIDE}.heatmap.png", heatmap))
    assert np.abs(ours - theirs).max() <= 1


def test_the_guides_grpcurl_examples_score_the_real_slide_and_strangers_are_refused(gateway, local, tmp_path):
    path = os.pathsep.join([*(str(Path(program(name)).parent) for name in ("grpcurl", "jq")), os.environ["PATH"]])

    def bash(script, **caller):
        env = os.environ | variables(gateway, **caller) | {"PATH": path}
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=env, capture_output=True)

    done = bash("".join(examples("sh")))

    assert done.returncode == 0, done.stderr
    assert b'"SERVING"' in done.stdout
    response = json.loads((tmp_path / "operation.json").read_text())["response"]
    assert_as_local(local, response["score"], tmp_path / "heatmap.png")
    assert response["model"]["audit"]["verdict"] == "VERDICT_INCONCLUSIVE"

    call = examples("sh")[0].splitlines()[0]
    get = "jq '{name}' operation.json | call google.longrunning.Operations/GetOperation"
    anonymous = call.replace('-cert "$TLS/tls.crt" -key "$TLS/tls.key"', "-connect-timeout 3")
    assert bash(f"{call}\n{get}").returncode == 0
    assert b"Failed to dial" in bash(f"{anonymous}\n{get}").stderr
    assert b"PermissionDenied" in bash(f"{call}\n{examples('sh')[2]}", role="audit").stderr
    assert b"NotFound" in bash(f"{call}\n{get}", role="administer", tenant="south").stderr


def test_a_node_client_with_only_the_protos_scores_the_real_slide_and_strangers_are_refused(gateway, local, tmp_path):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "node", ignore=shutil.ignore_patterns("node_modules"))
    install = [program("npm"), "ci", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run([*install, "--no-update-notifier"], cwd=folder, check=True)
    export = ["make", "-o", "install", "export-protos", f"BIN={Path(sys.executable).parent}"]
    subprocess.run([*export, f"EXPORTED_PROTOS={folder / 'protos'}"], cwd=ROOT, check=True)
    gateway.register(tenant="east")  # a tenant that does not have the slide yet

    def node(*arguments):
        done = subprocess.run([program("node"), *arguments], cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    by_name = gateway.address.replace("127.0.0.1", "localhost")
    arguments = variables(gateway, tenant="east") | {"SERVER": by_name}

    response = json.loads(node("score.js", "protos", *arguments.values(), "heatmap.png"))

    assert_as_local(local, response["score"], folder / "heatmap.png")
    assert response["model"]["audit"]["verdict"] == "VERDICT_INCONCLUSIVE"
    (folder / "refused.js").write_text(NODE_REFUSAL)
    others = (gateway.certificates.caller("audit", "east"), gateway.certificates.caller("administer", "south"))
    refusals = node("refused.js", by_name, response["operation"], *others)
    assert refusals.split() == ["UNAVAILABLE", "PERMISSION_DENIED", "NOT_FOUND"]


def test_the_guides_python_example_and_the_commands_need_only_the_base_install(gateway, local, tmp_path):
    extras = "torch prefect numba openslide imagecodecs shapely skimage tifffile minio simplejpeg pydicom httpx"
    without = f"import sys; sys.modules.update(dict.fromkeys({extras.split()}))\n"
    script = (
        f"{without}{examples('python')[0]}import histoaudit.cli.main, histoaudit.cli.remote, histoaudit.cli.display"
    )

    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | variables(gateway), capture_output=True
    )

    assert done.returncode == 0, done.stderr.decode()
    assert_as_local(local, float(done.stdout.split()[0]), tmp_path / "heatmap.png")


def test_predict_writes_what_it_writes_locally_and_goes_on_past_a_bad_slide(remote, local, tmp_path):
    (broken := tmp_path / "broken.svs").write_bytes(svs().read_bytes()[:3000])

    done = remote("score", "predict", broken, svs(), "--model", MODEL, "--out", out := tmp_path / "out")

    assert (done.status, "broken.svs" in done.err, "The other 1 are in" in done.err) == (2, True, True)
    assert sorted(each.name for each in out.iterdir()) == sorted(each.name for each in local.iterdir())
    for read, name in ((pd.read_csv, "predictions.csv"), (pd.read_parquet, f"{SLIDE}.parquet")):
        pd.testing.assert_frame_equal(read(out / name), read(local / name), atol=1e-4)


def test_an_administrator_allows_a_model_and_deletes_a_slide(gateway, remote, tmp_path):
    gateway.register("cheat", verdict="deceptive", localises=False)
    (slide := tmp_path / "a.svs").write_bytes(svs().read_bytes() + b"its own")
    (stale := tmp_path / "a.heatmap.png").write_text("of an earlier prediction")
    predict = ["predict", slide, "--model", "cheat", "--out", tmp_path]
    allow = ["models", "allow", "cheat", "--scoring", "--reason", "A trial."]

    refused = remote("score", *predict)
    assert (refused.status, "deceptive" in refused.err) == (2, True)
    assert "holds nothing" in remote("administer", "delete", slide).out  # so it was never sent
    assert (remote("score", *allow).status, remote("administer", *allow).status) == (2, 0)
    allowed = remote("score", *predict)

    assert allowed.status == 0
    assert all(text in allowed.out for text in ("The model is deceptive", "A trial.", "No heatmap"))
    assert not stale.exists()
    assert re.search("cheat: deceptive.*withholds its heatmaps.*A trial", remote("score", "models", "list").out)
    assert "and 1 operations" in remote("administer", "delete", slide).out
    assert slide.exists()
    assert "withholds its scores" in remote("administer", "models", "allow", "cheat").out


def test_scores_prints_and_ends_as_it_does_locally_and_its_operation_can_be_fetched(remote, tmp_path, capsys):
    table = scored_cohort(0, biology=0, shortcut=2).rename(columns={"attribute:site": "site"})
    table[["patient", "label", "score"]].astype({"label": int}).to_csv(tmp_path / "scores.csv", index=False)
    table[["patient", "site"]].to_csv(tmp_path / "clinic.csv", index=False)
    own, out, again = (tmp_path / name for name in ("own", "out", "again"))
    with contextlib.chdir(tmp_path):
        scores = ["scores", "scores.csv", *COLUMNS, "--join", "clinic.csv", "--useful-auroc", 0.55]
        scores += ["--require", "trustworthy"]
        status, printed = command(*scores, "--out", own), capsys.readouterr().out

        done = remote("audit", *scores, "--out", out)
        mistyped = remote("audit", *scores, "--fold", "absent", "--out", out)

    assert (done.status, done.out) == (status, printed.replace(str(own), str(out)))
    assert status == 3
    assert (out / "audit.json").read_text() == (own / "audit.json").read_text()
    assert (mistyped.status, "scores.csv" in mistyped.err, "absent" in mistyped.err) == (2, True, True)
    name = (out / "operation.txt").read_text().strip()
    assert re.search(f"{name} .* AuditTable  succeeded", remote("audit", "operations", "list").out)
    assert remote("audit", "operations", "fetch", name, "--out", again).status == 0
    assert (again / "shared/report.html").read_text() == (out / "shared/report.html").read_text()
    assert remote("administer", "operations", "delete", name).status == 0
    assert remote("audit", "operations", "cancel", name).status == 2


def write_study(folder, rows, **keys):
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(folder / "slides.csv", index=False)
    tasks = {"t": {"label": {"from": "slides", "column": "kind", "positive": "a"}}}
    (folder / "study.yaml").write_text(yaml.safe_dump({"slides": "slides.csv", "tasks": tasks, **keys}))
    return folder / "study.yaml"


def test_check_reports_a_studys_problems_with_status_2(remote, tmp_path):
    rows = {"slide": [svs(), "absent.svs"], "patient": ["p", "q"], "kind": ["b", "c"]}

    done = remote("audit", "check", write_study(tmp_path, rows, models=["nonsense"]), "--out", tmp_path / "out")

    assert (done.status, "Problems: 1" in done.err, "resnet18" in done.err) == (2, True, True)
    assert (tmp_path / "out/check.html").exists()


def test_a_command_never_runs_here_when_a_gateway_was_asked_for(remote, tmp_path):
    for arguments in (["init", tmp_path], ["models", "export", MODEL], ["run", "s", "--out", "o", "--plant", "ink"]):
        assert "Leave out --server" in remote("administer", *arguments).err
    assert command("operations", "list") == 2
    assert command("--server", f"unix:{tmp_path}/none", "models", "list") == 1
    assert not any(tmp_path.iterdir())


@contextmanager
def line_that_breaks(address, after_bytes):
    """A relay to the gateway that drops one connection. Yields its address, and the bytes that each carried there."""
    host, port = address.split(":")
    carried = []

    def relay(source, target, number=None):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not (number == 0 and carried[0] > after_bytes):
                target.sendall(data)
                if number is not None:
                    carried[number] += len(data)
        for each in (source, target):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError), contextlib.ExitStack() as sockets:
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection((host, int(port))))
                carried.append(0)
                for ends in ((near, far, len(carried) - 1), (far, near)):
                    threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", carried
        listener.shutdown(socket.SHUT_RDWR)


def test_an_upload_resumes_after_the_line_breaks_and_is_never_sent_twice(gateway, tmp_path):
    (path := tmp_path / "large").write_bytes(np.random.default_rng(0).bytes(48 * MIB))

    with (
        line_that_breaks(gateway.address, 44 * MIB) as (address, carried),
        Gateway(address, gateway.certificates.caller("score", TENANT)) as client,
    ):
        assert client.upload(path) == client.upload(path)

    first, second = carried
    assert first < 48 * MIB
    assert second < 41 * MIB


class Lost(grpc.RpcError):
    def code(self):
        return grpc.StatusCode.UNAVAILABLE

    def trailing_metadata(self):
        return ()


def test_a_lost_answer_starts_no_second_operation_and_a_damaged_download_leaves_no_file(gateway, tmp_path):
    with Gateway(gateway.address, gateway.certificates.caller("score", TENANT)) as client:
        request, started = pb.ScoreSlideRequest(model=MODEL, slide=client.upload_slide(svs())), []
        before, score = {each.name for each in client.operations()}, client._stub.ScoreSlide

        def losing_two_answers(*arguments):
            started.append(score(*arguments))
            if len(started) < 3:
                raise Lost
            return started[-1]

        client._stub.ScoreSlide = losing_two_answers
        operation = client.score_slide(request)

        assert {each.name for each in client.operations()} - before == {operation.name}
        assert (len(started), request.request_id) == (3, "")
        (file := operation.result().files[0]).sha256 = "0" * 64
        with pytest.raises(HistoauditError, match="damaged"):
            download(client._connection, operation.name, file, tmp_path / "file")
        assert not any(tmp_path.iterdir())


def test_an_address_that_never_answered_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("histoaudit.client.connection.time", SimpleNamespace(monotonic=lambda: 0))  # it cannot sleep
    with Gateway(f"127.0.0.1:{free_port()}") as client, pytest.raises(UnavailableError):
        client.list_models()


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a/../../b", "C:/x", "a\\..\\..\\b", ""])
def test_a_result_cannot_be_written_outside_its_folder(tmp_path, name):
    with pytest.raises(HistoauditError, match="no file of"):
        path_in(tmp_path, name)


def test_a_study_sends_what_it_names_and_nothing_else(tmp_path):
    named = ["pool/a.svs", "pool/a.xml", "pool/m.mrxs", "pool/m/Slidedat.ini", "pool/tiles/1.png", "pool/a.h5"]
    named += ["lab/vendor/v.onnx", "lab/vendor/v.onnx.data", "lab/encoder/config.json", "lab/encoder/model.safetensors"]
    for name in (*named, "pool/left-out.svs", "pool/letter.pdf", "pool/target.svs", "lab/encoder/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "pool/link.svs").symlink_to("target.svs")
    (tmp_path / "lab/vendor/card.yaml").write_text("{file: v.onnx, output: logit}")
    slides = ["a.svs", "m.mrxs", "tiles", "link.svs", "archived.svs", "left-out.svs"]
    rows = pd.DataFrame({"slide": [f"../pool/{each}" for each in slides], "patient": slides, "kind": list("ababax")})
    rows = rows.assign(annotation=["../pool/a.xml", *[""] * 5], h5="../pool/a.h5", letter="../pool/letter.pdf")
    models = [{"name": "v", "card": "vendor/card.yaml"}, {"name": "e", "encoder": "encoder"}]
    models += [{"name": "f", "features": "h5"}]
    study = write_study(tmp_path / "lab", rows, models=models, filters=[{"column": "kind", "exclude": "x"}])

    name, files = study_files(study)

    assert name == "lab/study.yaml"
    assert set(files) == {*named, name, "lab/slides.csv", "lab/vendor/card.yaml", "pool/link.svs"}
    assert files["pool/link.svs"].read_text() == "pool/target.svs"
    absolute = write_study(tmp_path / "lab", rows[:1].assign(slide=tmp_path / "pool/a.svs"))
    assert str(tmp_path / "pool/a.svs").lstrip("/") in study_files(absolute)[1]


@pytest.mark.parametrize(
    ("last_patient", "column", "sent"), [("", "consent", ["a.svs"]), ("c", "consnet", [])], ids=["row", "filter"]
)
def test_a_fault_in_a_study_sends_no_slide_that_its_filters_would_leave_out(tmp_path, last_patient, column, sent):
    rows = {"slide": ["a.svs", "b.svs", "c.svs"], "patient": ["a", "b", last_patient], "consent": ["yes", "no", "no"]}
    for name in rows["slide"]:
        (tmp_path / name).write_text(name)

    _, files = study_files(write_study(tmp_path, rows, filters=[{"column": column, "keep": "yes"}]))

    assert set(files) == {"study.yaml", "slides.csv", *sent}


def test_a_slide_sends_its_whole_series_and_a_folder_of_tiles_is_refused(tmp_path):
    series = sorted(shared("slides/dicom_camelyon_jpeg").iterdir())
    (tmp_path / "1.png").touch()

    files = slide_files(series[-1])

    assert (next(iter(files)), sorted(files.values())) == (series[-1].name, [each.resolve() for each in series])
    with pytest.raises(InputError, match="folder of tiles"):
        slide_files(tmp_path)
