"""deploy/compose.yaml as Compose itself reads it, held against the code and the Dockerfile. Nothing is started."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
import typer.main
from cryptography import x509
from prefect.settings import get_current_settings
from prefect.settings.legacy import _get_valid_setting_names

from histoaudit.cli.main import app
from histoaudit.core.settings import SERVICES, Settings
from histoaudit.core.tls import read_credentials
from tests.support.dockerfile import targets
from tests.support.needs import HISTOAUDIT, ROOT, program

PROFILES = ("cpu", "gpu", "torchserve", "torchserve-gpu")
ON_GPU = {"training", "inference", "attribution", "segmentation", "torchserve"}
TARGETS = targets()


def run(*command):
    env = {"PATH": f"{Path(HISTOAUDIT).parent}:{os.environ['PATH']}", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def copy_of_deploy(folder):
    return shutil.copytree(
        ROOT / "deploy", folder / "deploy", ignore=shutil.ignore_patterns(".env", "secrets*", "archive")
    )


def config(deploy, *profiles):
    chosen = [f"--profile={each}" for each in profiles]
    return run(program("docker-compose"), "--file", deploy / "compose.yaml", *chosen, "config", "--format", "json")


def services_of(deploy, *profiles):
    done = config(deploy, *profiles)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def target_of(service):
    return service.get("build", {}).get("target")


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    folder = copy_of_deploy(tmp_path_factory.mktemp("compose"))
    made = run(folder / "make-secrets", "audit.example.org")
    assert made.returncode == 0, made.stderr
    return folder


@pytest.fixture(scope="module")
def every_service(deploy):
    return services_of(deploy, "*")


@pytest.mark.parametrize("profile", PROFILES)
def test_in_each_profile_every_address_leads_to_one_container_of_the_right_image(deploy, profile):
    services = services_of(deploy, profile)
    certificate = x509.load_pem_x509_certificate(read_credentials(deploy / "secrets/service").certificate)
    hosts = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value

    def names_of(name):
        owner = services[name].get("network_mode", name).removeprefix("service:")
        return [owner, *(services[owner]["networks"]["inside"] or {}).get("aliases", [])]

    for wanted in SERVICES:
        host, port = services["worker"]["environment"][f"HISTOAUDIT_{wanted.upper()}_ADDRESS"].split(":")
        reached = {target_of(each) for name, each in services.items() if host in names_of(name)}
        assert reached - {"torchserve"} == {wanted}
        assert TARGETS[wanted].command == ["histoaudit", "serve", wanted, "--listen", f"0.0.0.0:{port}"]
        assert {host, "audit.example.org"} <= set(hosts.get_values_for_type(x509.DNSName))
    built = sorted(filter(None, map(target_of, services.values())))
    assert built == sorted(TARGETS.keys() - ({"torchserve"} if "torchserve" not in profile else set()))
    (inference,) = (each for each in services.values() if target_of(each) == "inference")
    assert ("HISTOAUDIT_TORCHSERVE" in inference["environment"]) == ("torchserve" in profile)
    for each in services.values():
        has_gpu = "gpu" in profile and target_of(each) in ON_GPU
        assert ("deploy" in each) == (each.get("environment", {}).get("HISTOAUDIT_DEVICE") == "cuda") == has_gpu


def test_its_commands_and_variables_exist(deploy, every_service, monkeypatch):
    known = {f"HISTOAUDIT_{name.upper()}" for name in Settings.model_fields}
    known |= _get_valid_setting_names(type(get_current_settings()))

    for service in filter(target_of, every_service.values()):
        image = TARGETS[target_of(service)]
        assert Path(service["build"]["context"], service["build"]["dockerfile"]) == deploy / "Dockerfile"
        env = image.environment | service.get("environment", {})
        assert {name for name in env if name.startswith(("HISTOAUDIT_", "PREFECT_"))} - known == set()
        with monkeypatch.context() as patch:
            for name in env.keys() & known:
                patch.setenv(name, env[name])
            Settings()
        program, *words = [*service["entrypoint"], "MODEL"] if service.get("entrypoint") else image.command
        if program == "histoaudit":
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("histoaudit", words)


def test_only_two_ports_are_published_on_loopback_and_every_container_is_confined(every_service):
    published = {(name, port["host_ip"]) for name, each in every_service.items() for port in each.get("ports", ())}

    assert published == {("gateway", "127.0.0.1"), ("prefect", "127.0.0.1")}
    assert all(each["read_only"] and each["cap_drop"] == ["ALL"] for each in every_service.values())
    assert "authority" not in json.dumps(every_service)


def test_there_is_no_default_password_and_the_made_ones_are_private_and_kept(deploy, tmp_path):
    before = (deploy / ".env").read_text()
    passwords = {line.partition("=")[2] for line in before.splitlines() if "PASSWORD" in line}

    assert "run deploy/make-secrets" in config(copy_of_deploy(tmp_path)).stderr
    assert list(map(len, passwords)) == [48] * 3
    modes = [stat.S_IMODE((deploy / name).stat().st_mode) for name in (".env", "secrets", "secrets/service/tls.key")]
    assert modes == [0o600, 0o700, 0o644]
    assert run(deploy / "make-secrets").returncode == 2
    assert (deploy / ".env").read_text() == before
    assert services_of(deploy).keys() == services_of(deploy, "cpu").keys()
