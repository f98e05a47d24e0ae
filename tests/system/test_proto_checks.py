"""`make lint-protos`, in a repository that holds a copy of the protos."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import ROOT, program

FIELD = "  // How many tiles were scored.\n  uint32 tiles = 5;\n"


@pytest.fixture
def released(tmp_path):
    """Gives the path of gateway.proto. An older release, which lacked every proto but one, must not count."""
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos", ignore=shutil.ignore_patterns("*.py*"))
    shutil.copy(ROOT / "Makefile", tmp_path)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    for tag, files in (("v0.9.0", "protos/histoaudit/v1/common.proto"), ("v0.10.0", "protos")):
        for step in (["add", files], ["commit", "-qm", tag], ["tag", tag]):
            subprocess.run([*git, *step], check=True)
    return protos / "histoaudit/v1/gateway.proto"


def lint(folder):
    env = os.environ | {"PATH": f"{Path(program('buf')).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["make", "-o", "install", "-o", "tools", "lint-protos", f"BIN={Path(sys.executable).parent}"]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_a_new_field_passes(released, tmp_path):
    released.write_text(released.read_text().replace(FIELD, f"{FIELD}  // New.\n  uint32 added = 99;\n"))

    done = lint(tmp_path)

    assert (done.returncode, "No release" in done.stdout) == (0, False), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (FIELD.replace("uint32", "string"), 'changed type from "uint32" to "string"'),
        (f"{FIELD}  uint32 added = 99;\n", "should have a non-empty comment"),
        (None, "was deleted"),
    ],
)
def test_a_break_or_a_lapse_of_style_fails(released, tmp_path, changed, complaint):
    if changed:
        released.write_text(released.read_text().replace(FIELD, changed))
    else:
        released.unlink()

    done = lint(tmp_path)

    assert done.returncode != 0
    assert complaint in done.stdout
