"""The four images without torch and the worker's, built for real, complete a study together on MinIO."""

import json
import secrets
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from histoaudit.core.s3 import s3_client
from histoaudit.core.settings import Settings
from tests.support.certificates import Certificates
from tests.support.images import buildah_in
from tests.support.needs import histoaudit
from tests.support.prefect_api import PrefectApi
from tests.support.servers import free_port
from tests.support.tissue_study import write_tissue_study

pytestmark = pytest.mark.images

BUILT = ("worker", "prefect", "tiling", "statistics", "gateway")  # the largest first, while the disk is empty
UID = 10001


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    with buildah_in(tmp_path_factory.mktemp("images")) as buildah:
        yield {name: buildah.build(name) for name in BUILT}


@pytest.fixture(scope="module")
def stack(containers, minio_server, tmp_path_factory):
    """The worker runs the four torch services itself, from the libraries that their images have too."""
    (s3_address, secret), certificates = minio_server, Certificates(tmp_path_factory.mktemp("tls"))
    subprocess.run(["chown", "-R", str(UID), certificates.service], check=True)
    s3 = {"s3_endpoint": f"http://{s3_address}", "s3_access_key": "tester", "s3_secret_key": secret}
    (client := s3_client("", Settings(**s3))).make_bucket("images")
    ports, auth = {name: free_port() for name in BUILT}, f"tester:{secrets.token_hex()}"
    settings = s3 | {"store": "s3://images/store", "archive": "s3://images/archive", "tls_dir": "/tls", "threads": 1}
    settings |= {f"{name}_address": f"127.0.0.1:{ports[name]}" for name in ("tiling", "statistics")}
    env = {f"HISTOAUDIT_{name.upper()}": value for name, value in settings.items()}
    env |= {"PREFECT_API_URL": f"http://127.0.0.1:{ports['prefect']}/api", "PREFECT_API_AUTH_STRING": auth}
    server = {"API_HOST": "127.0.0.1", "API_PORT": ports["prefect"], "API_AUTH_STRING": auth}
    with ExitStack() as running:
        running.enter_context(containers["prefect"].serving({f"PREFECT_SERVER_{k}": v for k, v in server.items()}))
        containers["prefect"].wait_until_healthy()
        for name in ("tiling", "statistics", "worker", "gateway"):
            own = env | {"HISTOAUDIT_HEALTH_LISTEN": f"127.0.0.1:{free_port()}"}
            volumes = [f"{certificates.service}:/tls:ro"]
            running.enter_context(containers[name].serving(own, f"127.0.0.1:{ports[name]}", volumes))
            containers[name].wait_until_healthy()
        prefect = running.enter_context(closing(PrefectApi(env["PREFECT_API_URL"], auth)))
        as_auditor = ["--server", f"127.0.0.1:{ports['gateway']}", "--tls-dir", certificates.caller("audit")]
        yield SimpleNamespace(s3=client, prefect=prefect, as_auditor=as_auditor)


@pytest.mark.parametrize("name", BUILT)
def test_the_health_check_fails_until_the_service_runs(containers, name):
    unused = {"HISTOAUDIT_HEALTH_LISTEN": f"127.0.0.1:{free_port()}", "PREFECT_SERVER_API_PORT": free_port()}
    assert containers[name].health(unused).returncode == 1


def test_prefect_does_not_start_without_a_password(containers):
    refused = containers["prefect"].run(*containers["prefect"].config["Entrypoint"], "version")
    assert "PREFECT_SERVER_API_AUTH_STRING: set it" in refused.stderr


@pytest.mark.parametrize("name", BUILT)
def test_each_is_healthy_as_a_user_who_can_write_only_temporary_files(containers, stack, name):
    container = containers[name]
    writable = container.run("find", "/", "-xdev", "-writable", "!", "-type", "l", "-prune").stdout.split()

    assert container.health().returncode == 0
    assert container.processes()[-1].uids() == (UID, UID, UID)
    assert "/tmp" in writable
    assert set(writable) <= {"/tmp", "/var/tmp", "/run/lock", "/dev", "/tls"}
    assert any(Path(container.root).glob("opt/histoaudit/lib/*/site-packages/torch")) == (name == "worker")


def test_a_study_in_an_s3_archive_goes_from_prefect_to_a_report_at_the_gateway(stack, tmp_path):
    study = write_tissue_study(tmp_path / "study")
    spec = yaml.safe_load(study.read_text()) | {"models": [{"name": "shufflenet_v2", "weights": "random"}]}
    spec |= {"nuclei": {"model": "watershed"}, "tasks": {"tumour": spec["tasks"]["tumour"] | {"relies_on": "nuclei"}}}
    study.write_text(yaml.safe_dump(spec))
    for path in filter(Path.is_file, study.parent.rglob("*")):
        stack.s3.fput_object("images", f"archive/local/studies/breast/{path.relative_to(study.parent)}", str(path))

    ended = stack.prefect.ended(run := stack.prefect.start_study("breast", "local"), 1200)

    assert ended["type"] == "COMPLETED", ended["message"]
    (verdicts,) = stack.prefect.artifacts(run)
    assert "feature ` nuclei `" in verdicts
    fetch = verdicts.partition("GATEWAY")[2].split()[:3]
    assert histoaudit(*stack.as_auditor, *fetch, "--out", tmp_path / "results").returncode == 0
    (audit,) = json.loads((tmp_path / "results/audit.json").read_text())["audits"]
    assert f"` shufflenet_v2 `: {audit['verdict'].replace('_', ' ')}" in verdicts
    assert (tmp_path / "results/report.html").read_text().startswith("<!doctype html>")
    assert "<title>Prefect" in httpx.get(stack.prefect.http.base_url.join("/"), follow_redirects=True).text
