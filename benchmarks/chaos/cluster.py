"""MinIO, Prefect, two workers and two replicas of each service, as processes on loopback."""

import json
import os
import random
import re
import secrets
import signal
import socket
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from minio import Minio

from histoaudit.core.operations import StoredOperation
from histoaudit.core.settings import SERVICES, Settings
from histoaudit.core.store import Store
from histoaudit.flows.prefect_server import bypass_proxy, private_server
from tests.support.needs import program
from tests.support.prefect_api import PrefectApi
from tests.support.servers import answers, minio_environment, wait_for

REPLICAS = 2
BUCKET, TENANT, STUDY = "chaos", "local", "phantoms"
WORKER_LOST_S = 15
START_WITHIN_S = 600
RUNNING_CALLS = re.compile(r'^histoaudit_queue_calls\{.*state="running"\} (\d+)', re.MULTILINE)


class Process:
    """A server that can be killed, and started again at the same address."""

    def __init__(self, command: list[Any], environment: dict[str, str], log: Path, ready_url: str) -> None:
        self.name, self._command, self._environment = log.stem, command, environment
        self._log, self._ready_url, self._read_bytes = log, ready_url, 0
        self._events: list[dict[str, Any]] = []
        self._cpu_s = 0.0
        self.start()

    def start(self) -> None:
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(self._command, env=os.environ | self._environment, stdout=log, stderr=log)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def log_stacks(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def wait_until_ready(self) -> None:
        wait_for(lambda: answers(self._ready_url), self._process, self._log, START_WITHIN_S)

    def events(self) -> list[dict[str, Any]]:
        """Its log since `forget`. For one thread."""
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            whole_lines = b"".join(log.read().rpartition(b"\n")[:2])
        self._read_bytes += len(whole_lines)
        self._events += [json.loads(line) for line in whole_lines.splitlines() if line.startswith(b'{"time"')]
        return self._events

    def forget(self) -> None:
        self.events().clear()

    def has_used_cpu(self) -> bool:
        """Since it was last asked. It costs far less than asking for metrics."""
        before, self._cpu_s = self._cpu_s, sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return self._cpu_s != before

    def running_calls(self) -> int:
        try:
            with urllib.request.urlopen(f"{self._ready_url}?name[]=histoaudit_queue_calls", timeout=30) as response:
                return sum(map(int, RUNNING_CALLS.findall(response.read().decode())))
        except OSError:
            return 0


@dataclass(frozen=True)
class Cluster:
    processes: dict[str, list[Process]]  # by service, and "worker" and "store"
    prefect: PrefectApi
    store: Store
    s3: Minio

    def each_process(self) -> Iterator[Process]:
        return (process for group in self.processes.values() for process in group)

    def finished_calls(self, service: str) -> list[dict[str, Any]]:
        events = (event for process in self.processes[service] for event in process.events())
        return [event for event in events if event["event"] == "call" and event["code"] == "OK"]

    def put_study(self, folder: Path) -> None:
        for path in (each for each in folder.rglob("*") if each.is_file()):
            self.s3.fput_object(BUCKET, f"archive/{TENANT}/studies/{STUDY}/{path.relative_to(folder)}", str(path))

    def start_afresh(self) -> str:
        """Starts the study on an empty store. Only the secret of the pseudonyms stays, so that they can be compared."""
        for process in self.each_process():
            process.wait_until_ready()
            process.forget()
        for each in list(self.s3.list_objects(BUCKET, "store/", recursive=True)):
            if not each.object_name.endswith("/pseudonyms.key"):
                self.s3.remove_object(BUCKET, each.object_name)
        return self.prefect.start_study(STUDY, TENANT)

    def results(self, run: str) -> dict[str, bytes]:
        self.processes["store"][0].wait_until_ready()
        ending = StoredOperation(self.store, self.store.pseudonym("flow_run", run)).ending()
        return {name: self.store.get(file.key) for name, file in ending.files.items()} if ending else {}


@contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    """Logs go to `folder`."""
    bypass_proxy()
    with ExitStack() as stack:

        def start(name: str, command: list[Any], environment: dict[str, str], ready_url: str) -> Process:
            stack.callback((process := Process(command, environment, folder / f"{name}.log", ready_url)).kill)
            return process

        for each in ("prefect", "tmp"):
            (folder / each).mkdir()
        prefect = stack.enter_context(private_server(folder / "prefect"))
        ports = _distinct_ports()
        address, secret = next(ports), secrets.token_hex(12)
        command = [program("minio"), "server", folder / "minio", "--address", address, "--quiet"]
        minio = start("store", command, minio_environment(secret), f"http://{address}/minio/health/cluster")
        minio.wait_until_ready()
        s3 = Minio(address, access_key="tester", secret_key=secret, secure=False, region="us-east-1")
        s3.make_bucket(BUCKET)
        stored = {"store": f"s3://{BUCKET}/store", "s3_endpoint": f"http://{address}"}
        stored |= {"s3_access_key": "tester", "s3_secret_key": secret}
        listen = {name: [next(ports) for _ in range(REPLICAS)] for name in (*SERVICES, "worker")}
        settings = stored | {f"{name}_address": ",".join(listen[name]) for name in SERVICES}
        settings |= {"archive": f"s3://{BUCKET}/archive", "worker_lost_s": WORKER_LOST_S, "checkpoint_s": 0.5}
        environment = {f"HISTOAUDIT_{name.upper()}": str(value) for name, value in settings.items()}
        environment |= {"PREFECT_API_URL": prefect.api_url, "PREFECT_API_AUTH_STRING": prefect.auth_string}
        environment |= {"PREFECT_HOME": str(folder / "prefect"), "TMPDIR": str(folder / "tmp")}
        environment |= {"HISTOAUDIT_THREADS": "1", "OMP_NUM_THREADS": "1"}

        def replica(name: str, number: int) -> Process:
            command = [sys.executable, "-m", "histoaudit.cli", "serve", name, "--listen", listen[name][number]]
            own = environment | {"HISTOAUDIT_METRICS_LISTEN": (metrics := next(ports))}
            return start(f"{name}-{number + 1}", command, own, f"http://{metrics}/metrics")

        prefect.wait_until_ready()
        processes = {name: [replica(name, number) for number in range(REPLICAS)] for name in listen}
        stack.callback((api := PrefectApi(prefect.api_url, prefect.auth_string)).close)
        yield Cluster(processes | {"store": [minio]}, api, Store.open(Settings(tenant=TENANT, **stored)), s3)


def _distinct_ports() -> Iterator[str]:
    """Below the range of outgoing connections, one of which could otherwise take the port of a dead server."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 10_000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield f"127.0.0.1:{port}"
