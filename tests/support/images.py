"""Builds and runs images with buildah alone, in a store of their own, on a stand-in for the published Python image."""

import json
import os
import shutil
import ssl
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.needs import ROOT, absent, program
from tests.support.servers import running, wait_for

BASE = "localhost/debian:test"
CERTIFICATES = "/etc/ssl/host.crt"


class Buildah:
    def __init__(self, folder):
        if os.geteuid():
            absent("debootstrap and buildah's chroot need root")
        self.folder = folder
        self.command = [program("buildah"), "--storage-driver", "vfs", "--root", f"{folder}/store"]
        self.command += ["--runroot", f"{folder}/run"]
        self.env = {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(folder)}

    def __call__(self, *arguments):
        return self._run(*self.command, *arguments)

    def make_base(self):
        """It trusts the authorities that this machine does, so that it builds behind the same proxy."""
        root = self.folder / "debian"
        self._run(program("debootstrap"), "--variant=minbase", "--include=ca-certificates", "bookworm", root)
        python = f"python={(ROOT / '.python-version').read_text().strip()}"
        shutil.rmtree(root / "usr/local")
        where = "--prefix", root / "usr/local", "--relocate-prefix", "/usr/local"
        self._run(program("micromamba"), "create", "--yes", *where, "--channel", "conda-forge", python, "pip")
        shutil.rmtree(root / "var/cache/apt/archives")
        (root / CERTIFICATES[1:]).parent.mkdir(exist_ok=True)
        shutil.copyfile(ssl.get_default_verify_paths().cafile, root / CERTIFICATES[1:])
        container = self("from", "scratch")
        self("add", "--quiet", container, root, "/")
        self("config", "--env", f"SSL_CERT_FILE={CERTIFICATES}", "--env", f"PIP_CERT={CERTIFICATES}", container)
        self("commit", "--quiet", "--format", "docker", "--rm", container, BASE)
        shutil.rmtree(root)

    def build(self, name):
        """Returns a container of it. With no layer cache, since vfs keeps a whole copy for each layer."""
        builder = " ".join([*self.command, "build", "--layers=false", "--format", "docker", "--pull=never"])
        settings = [f"IMAGES={name}", "TAG=test", f"BUILDER={builder}", f"BUILD_OPTIONS=--build-arg BASE={BASE}"]
        self._run("make", "--directory", ROOT, "images", *settings)
        config = json.loads(self("inspect", "--type", "image", image := f"localhost/histoaudit-{name}:test"))
        return Container(self, name, self("from", "--pull=never", image), config["Docker"]["config"])

    def _run(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | self.env)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()


class Container:
    """As the image's own user, with a new /tmp. `buildah run` heeds no entry point or health check, so this does."""

    def __init__(self, buildah, name, container, config):
        self.config, self._buildah, self._container = config, buildah, container
        self.log, scratch = buildah.folder / f"{name}.log", buildah.folder / f"{name}-tmp"
        scratch.mkdir()
        scratch.chmod(0o1777)
        self._options = ["--volume", f"{scratch}:/tmp"]
        self.root = buildah("mount", container)

    def run(self, *command):
        return subprocess.run(self._line(command), capture_output=True, text=True, env=os.environ | self._buildah.env)

    def health(self, env=None):
        kind, *command = self.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.run("env", *(f"{name}={value}" for name, value in (env or {}).items()), *command)

    @contextmanager
    def serving(self, env, listen=None, volumes=()):
        """With the image's own command, but on loopback: a chroot shares this machine's network."""
        self._options += [f"--volume={each}" for each in volumes]
        self._options += [f"--env={name}={value}" for name, value in env.items()]
        command = [listen if each == "0.0.0.0:50051" else each for each in self.config["Cmd"]]
        with running(self._line([*self.config["Entrypoint"], *command]), self._buildah.env, self.log) as self.process:
            try:
                yield self
            finally:
                with suppress(psutil.NoSuchProcess):
                    for each in self.processes():
                        each.kill()

    def wait_until_healthy(self):
        wait_for(lambda: self.health().returncode == 0, self.process, self.log, 600)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def _line(self, command):
        return [*self._buildah.command, "run", *self._options, self._container, "--", *command]


@contextmanager
def buildah_in(folder):
    try:
        (buildah := Buildah(folder)).make_base()
        yield buildah
    finally:
        shutil.rmtree(folder)
