"""What a test needs from outside. An absence skips the test, but fails it in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HISTOAUDIT = str(Path(sys.executable).with_name("histoaudit"))


def absent(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared(relative):
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        absent(f"{path} is absent")
    return path


def program(name):
    path = shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        absent(f"the program {name} is not installed")
    return path


def histoaudit(*arguments, env=None):
    command = [HISTOAUDIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=900)
