"""A real TorchServe, in a folder that `models export` wrote."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from histoaudit.core.errors import UnavailableError
from histoaudit.core.settings import Settings
from histoaudit.inference.servicer import InferenceServicer
from tests.support.needs import program
from tests.support.servers import free_port, wait_for

KEY_LIFE_S = 3


def on_free_ports(folder):
    ports = {old: str(free_port()) for old in ("7070", "7071", "8080", "8081", "8082")}
    text = (folder / "config.properties").read_text()
    for old, new in ports.items():
        text = text.replace(f"{old}\n", f"{new}\n")
    (folder / "config.properties").write_text(f"{text}token_expiration_min={KEY_LIFE_S / 60}\n")


def is_ready(folder):
    with suppress(UnavailableError):
        InferenceServicer(Settings(torchserve=folder, store=str(folder))).check_ready()
        return True
    return False


@contextmanager
def torchserve(folder, *options):
    """Started as the manual says, and killed with its workers, as a crash would."""
    program("java")
    command = [Path(sys.executable).with_name("torchserve"), "--start", "--ncs", "--ts-config", "config.properties"]
    env = os.environ | {"TMPDIR": str(folder), "TEMP": str(folder), "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}
    with (log := folder / "log").open("w") as output:
        process = subprocess.Popen(
            [*command, "--foreground", *options], cwd=folder, env=env, stdout=output, stderr=output
        )
    try:
        wait_for(lambda: is_ready(folder), process, log)
        yield
    finally:
        family = [*psutil.Process(process.pid).children(recursive=True), process]
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
