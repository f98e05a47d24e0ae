"""A small file system that can really fill up. It is mounted in a namespace of its own, and ends with the test."""

import errno
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class SmallDisk:
    inside: Path  # for a command that starts with `enter`
    outside: Path  # for this process
    enter: list[str]

    def fill(self, leaving_bytes=0):
        with (self.outside / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError) as caught:  # noqa: PT011, PT012
            while True:
                filler.write(bytes(1 << 20))
        assert caught.value.errno == errno.ENOSPC
        os.truncate(filler.name, max(0, Path(filler.name).stat().st_size - leaving_bytes))

    def make_room(self):
        (self.outside / "filler").unlink()


@contextmanager
def small_disk(folder, size_mib):
    """Skips even in CI, where containers may forbid it."""
    folder.mkdir()
    script = f'mount -t tmpfs -o size={size_mib}m tmpfs "$0" && echo mounted && read -r _'
    try:
        holder = subprocess.Popen(
            ["unshare", "-rm", "sh", "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    except FileNotFoundError:
        pytest.skip("unshare is not installed")
    with holder:
        if not holder.stdout.readline():
            pytest.skip("this machine lets no user mount a tmpfs")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield SmallDisk(folder, Path(f"/proc/{holder.pid}/root{folder}"), enter)
