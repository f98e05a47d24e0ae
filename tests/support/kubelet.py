"""Runs a release's pods as local processes, from the specs and secrets that the API server holds.

Nothing is added to a container's command or environment but what an image has. Three things are translated: a mount's
path into a folder, 0.0.0.0 and 127.0.0.1 into the pod's own loopback address, and a Service's name into its pod's.
"""

import json
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from histoaudit.core.settings import SERVICES
from tests.support.chart import COMPONENT
from tests.support.needs import program
from tests.support.servers import answers, wait_for

COMPONENTS = ("s3", "postgresql", "prefect", *SERVICES, "gateway", "worker", "certificate", "gc", "test")
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
UNUSED = ("*.a", "terminfo", "man", "locale", "*doc")  # of the files beside PostgreSQL's


class Kubelet(ExitStack):
    def __init__(self, release):
        super().__init__()
        self.release, network = release, f"127.{secrets.randbelow(250) + 2}.{secrets.randbelow(256)}"
        self.addresses = {name: f"{network}.{number}" for number, name in enumerate(COMPONENTS, 1)}
        # Not pytest's folder, which another user cannot enter and which is too deep for a socket.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="pods-")))
        self.folder.chmod(0o711)

    def claim(self, name):
        (folder := self.folder / f"claim-{name}").mkdir(exist_ok=True)
        return folder

    def admit(self, pod):
        return self.enter_context(Pod(self, pod))


class Pod(ExitStack):
    def __init__(self, kubelet, pod):
        super().__init__()
        self.kubelet, self.release, self.spec, self.name = (
            kubelet,
            kubelet.release,
            pod["spec"],
            pod["metadata"]["name"],
        )
        self.address = kubelet.addresses[component := pod["metadata"]["labels"][COMPONENT]]
        self.folder = Path(tempfile.mkdtemp(dir=kubelet.folder))
        self.volumes = {each["name"]: self._volume(each) for each in self.spec["volumes"]}
        (self.main,) = self.spec["containers"]
        self._secrets, self._user = {}, None
        self._hosts = {
            each["metadata"]["name"]: kubelet.addresses[each["spec"]["selector"][COMPONENT]]
            for each in self.release.get("services")
        }
        self._path = [Path(sys.executable).parent, Path(program("minio")).parent, *os.get_exec_path()]
        if component == "postgresql" and os.getuid() == 0:
            self._leave_root()

    def start(self, before_sidecar=lambda: None):
        for container in self.spec.get("initContainers", []):
            if container.get("restartPolicy") == "Always":
                before_sidecar()
                self._start(container)
            else:
                assert self._start(container).wait(300) == 0, self.log(container).read_text()
        self.process = self._start(self.main)
        return self

    def wait_until_ready(self):
        wait_for(self._listens, self.process, self.log(), 600)  # cheaper than a probe
        handlers = {str(self.main[name].get("exec") or self.main[name]["httpGet"]): name for name in PROBES}
        for probe in handlers.values():
            wait_for(lambda probe=probe: self.passes(probe) or time.sleep(2), self.process, self.log(), 600)

    def finish(self):
        """Its exit status, which the API server is told too."""
        status = self.process.wait(300)
        phase = json.dumps({"status": {"phase": "Failed" if status else "Succeeded"}})
        self.release.kubectl("patch", "pod", self.name, "--subresource=status", "--type=merge", "--patch", phase)
        return status

    def passes(self, name):
        if request := (probe := self.main[name]).get("httpGet"):
            return answers(f"http://{self.address}:{self.port(request['port'])}{request['path']}")
        return self.execute(*probe["exec"]["command"]).returncode == 0

    def execute(self, *command, given=None):
        return subprocess.run(input=given, capture_output=True, timeout=120, **self._process(self.main, command))

    def port(self, name):
        return next(each["containerPort"] for each in self.main["ports"] if each["name"] == name)

    def log(self, container=None):
        return self.folder / f"{(container or self.main)['name']}.log"

    def _listens(self):
        with socket.socket() as connection:
            return connection.connect_ex((self.address, self.main["ports"][0]["containerPort"])) == 0

    def _start(self, container):
        with self.log(container).open("w") as log:
            options = self._process(container, [*container["command"], *container.get("args", [])])
            process = psutil.Popen(stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
        self.callback(_kill_with_children, process)
        return process

    def _process(self, container, command):
        folders = {each["mountPath"]: str(self.volumes[each["name"]]) for each in container["volumeMounts"]}
        names = folders | self._hosts | dict.fromkeys(("0.0.0.0", "127.0.0.1"), self.address)
        pattern = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, names))})(?![\w.-])")

        def translated(text):
            is_certified_name = text.startswith("--host=")
            return text if is_certified_name else pattern.sub(lambda found: names[found[0]], text)

        env = {
            "PATH": os.pathsep.join(map(str, self._path)),
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.release.cluster.port),
        }
        for each in container.get("env", []):
            env[each["name"]] = translated(each["value"]) if "value" in each else self._value(each, container)
        assert not [value for value in env.values() if f"{self.release.name}-histoaudit" in value], "names no Service"
        cwd = translated(container.get("workingDir", "")) or self.folder
        return {"args": list(map(translated, command)), "env": env, "cwd": cwd, "user": self._user}

    def _value(self, variable, container):
        if reference := variable["valueFrom"].get("secretKeyRef"):
            if (name := reference["name"]) not in self._secrets:
                self._secrets[name] = self.release.secret(name)
            return self._secrets[name][reference["key"]].decode()
        kind, resource = variable["valueFrom"]["resourceFieldRef"]["resource"].split(".")
        return str(math.ceil(float(container["resources"][kind][resource].replace("m", "e-3"))))

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self.kubelet.claim(claim["claimName"])
        (folder := self.folder / volume["name"]).mkdir()
        for source in volume.get("projected", {}).get("sources", [volume]):
            for name, data in self._files(source).items():
                (folder / name).write_bytes(data)
        return folder

    def _files(self, source):
        match source:
            case {"secret": {"secretName": name, "items": items}}:
                data = self.release.secret(name)
                return {each["path"]: data[each["key"]] for each in items}
            case {"secret": {"secretName": name}}:
                return self.release.secret(name)
            case {"configMap": {"name": name}}:
                return {key: text.encode() for key, text in self.release.get("configmap", name)["data"].items()}
            case {"serviceAccountToken": {"path": path}}:
                return {path: self.release.kubectl("create", "token", self.spec["serviceAccountName"]).strip().encode()}
            case {"downwardAPI": {"items": [{"path": path, "fieldRef": {"fieldPath": "metadata.namespace"}}]}}:
                return {path: self.release.namespace.encode()}
        assert "emptyDir" in source, source
        return {}

    def _leave_root(self):
        """PostgreSQL refuses to run as root, and another user may be unable to enter this checkout."""
        tools, image = Path(program("postgres")).parents[1], self.folder / "image"
        for folder in ("lib", "share"):
            shutil.copytree(tools / folder, image / folder, symlinks=True, ignore=shutil.ignore_patterns(*UNUSED))
        (image / "bin").mkdir()
        for each in ("initdb", "postgres", "pg_isready", "pg_dump", "pg_restore"):
            shutil.copy(tools / "bin" / each, image / "bin")
        self._user, self._path = "nobody", [image / "bin", *os.defpath.split(os.pathsep)]
        for folder in (self.folder, *self.volumes.values()):
            shutil.chown(folder, self._user)


def _kill_with_children(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
