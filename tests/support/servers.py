"""Real servers on loopback."""

import importlib
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from minio import Minio

import histoaudit.flows  # noqa: F401  (turns Prefect's telemetry off, for child processes too)
from tests.support.needs import HISTOAUDIT, program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, env, log):
    with Path(log).open("w") as output:
        process = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for(condition, process, log, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert process.poll() is None, Path(log).read_text()
        assert time.monotonic() < deadline, Path(log).read_text()
        time.sleep(0.1)
    return result


def answers(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


@contextmanager
def services(names, env, folder, port=0):
    """One `histoaudit serve` process each. Yields their addresses."""
    with ExitStack() as stack:
        started = {}
        for name in names:
            log = folder / f"{name}.log"
            command = [HISTOAUDIT, "serve", name, "--listen", f"127.0.0.1:{port}"]
            started[name] = (stack.enter_context(running(command, env, log)), log)
        for process, log in started.values():
            wait_for(lambda log=log: "Serving" in log.read_text(), process, log)
        yield {name: log.read_text().split(" on ")[1].split()[0] for name, (_, log) in started.items()}


def minio_environment(secret):
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    return quiet | {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": secret}


@contextmanager
def running_minio(folder, enter=(), disk=None):
    address, secret = f"127.0.0.1:{free_port()}", secrets.token_hex(12)
    command = [*enter, program("minio"), "server", (disk or folder) / "data", "--address", address, "--quiet"]
    with running(command, minio_environment(secret), folder / "log") as process:
        wait_for(lambda: answers(f"http://{address}/minio/health/cluster"), process, folder / "log")
        yield address, secret


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_settings(minio_server):
    return empty_bucket(*minio_server)


def empty_bucket(address, secret):
    """Its settings."""
    bucket = f"test-{secrets.token_hex(4)}"
    Minio(address, access_key="tester", secret_key=secret, secure=False, region="us-east-1").make_bucket(bucket)
    return {
        "store": f"s3://{bucket}/some/prefix",
        "s3_endpoint": f"http://{address}",
        "s3_access_key": "tester",
        "s3_secret_key": secret,
    }


@pytest.fixture(scope="module")
def prefect_server(tmp_path_factory):
    """Each module's own, since some tests read all of its records."""
    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    command = [Path(sys.executable).with_name("prefect"), "server", "start", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--analytics-off", "--no-ui"]
    url = f"http://127.0.0.1:{port}/api"
    with running(command, {"PREFECT_HOME": str(home)}, home / "log") as process:
        wait_for(lambda: answers(f"{url}/health"), process, home / "log")
        yield url


@pytest.fixture(scope="module")
def shared_prefect(prefect_server):
    """Runs in this module use one server, where each would spend ten seconds starting its own."""

    settings = importlib.import_module("prefect.settings")
    with pytest.MonkeyPatch.context() as patch, settings.temporary_settings({settings.PREFECT_API_URL: prefect_server}):
        patch.setenv("PREFECT_API_URL", prefect_server)
        yield
