"""Times two contenders in alternate turns, each in a process of its own, on the same cores.

A module of rows has `rows(scratch: Path) -> Iterator[Row]`. It imports libraries inside its set-up functions, so that
a contender's memory holds only what it uses.
"""

import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
PEERS = Path(sys.prefix, "peers")
CORES = sorted(os.sched_getaffinity(0))
THREAD_VARIABLES = ("HISTOAUDIT_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VIPS_CONCURRENCY")
HISTOAUDIT = (sys.executable, "-m", "histoaudit.cli")
MEMORY_POLL_S = 0.1
A_TENTH_SLOWER = 1 / 1.1  # as a ratio


@dataclass(frozen=True)
class Turn:
    seconds: float
    peak_bytes: int
    output: Any = None


Contender = Callable[[], AbstractContextManager[Callable[[], Turn]]]


@dataclass(frozen=True)
class Row:
    stage: str
    case: str  # the input, interface and store
    threads: int
    ours: Turn
    peer_name: str
    peer: Turn
    ratio: float  # the peer's time over ours
    target: float | None = None  # the least ratio
    agreement: str = ""  # what the check of equal output found


def compare(
    stage: str,
    case: str,
    ours: Contender,
    peer_name: str,
    peer: Contender,
    agree: Callable[[Any, Any], str],
    target: float | None = None,
    threads: int = len(CORES),
    turns: int = 3,
) -> Row:
    """`agree` gets our output and the peer's. It raises if they differ, and otherwise says how close they are."""
    with on_cores(threads), ours() as our_turn, peer() as peer_turn:
        mine, theirs = zip(*[(our_turn(), peer_turn()) for _ in range(turns)], strict=True)
        agreement = agree(mine[-1].output, theirs[-1].output)
    ratio = statistics.median(b.seconds / a.seconds for a, b in zip(mine, theirs, strict=True))
    case += ", one turn" if turns == 1 else ""
    return Row(stage, case, threads, _typical(mine), peer_name, _typical(theirs), ratio, target, agreement)


def measure(contender: Contender, threads: int = len(CORES), turns: int = 3) -> Turn:
    """One contender alone, for a row that is put together from parts."""
    with on_cores(threads), contender() as turn:
        return _typical([turn() for _ in range(turns)])


def _typical(turns: Sequence[Turn]) -> Turn:
    """With the last output."""
    seconds, peak = statistics.median(each.seconds for each in turns), max(each.peak_bytes for each in turns)
    return Turn(seconds, peak, turns[-1].output)


@contextmanager
def on_cores(threads: int) -> Iterator[None]:
    """Processes started inside inherit the cores, the thread counts and the peers' libraries."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(PEERS)]))
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES[:threads])
    try:
        with mock.patch.dict(os.environ, dict.fromkeys(THREAD_VARIABLES, str(threads)), PYTHONPATH=path):
            os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or only our source would be compiled at each start
            yield
    finally:
        os.sched_setaffinity(0, before)


def whole_process(
    command: Callable[[Path], list[Any]],
    read: Callable[[Path], Any] = lambda out: None,
    environment: Callable[[Path], Mapping[str, str]] = lambda out: {},
) -> Contender:
    """From start to exit. Each turn gets an empty folder, from which `read` then takes the output, untimed."""

    def turn() -> Turn:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder)
            arguments, variables = [str(part) for part in command(out)], {**os.environ, **environment(out)}
            return Turn(*_run(arguments, variables), read(out))

    @contextmanager
    def contender() -> Iterator[Callable[[], Turn]]:
        yield turn

    return contender


def scaled_up(sampled: Contender) -> Contender:
    """For a peer that did a share of the work. Its output comes with that `share` and the `seconds` spent on it.

    Those are scaled up, and the start-up is not.
    """

    def scaled(turn: Turn) -> Turn:
        output, progress = turn.output
        return Turn(turn.seconds + progress["seconds"] * (1 / progress["share"] - 1), turn.peak_bytes, output)

    @contextmanager
    def contender() -> Iterator[Callable[[], Turn]]:
        with sampled() as turn:
            yield lambda: scaled(turn())

    return contender


def script(function: Callable[..., object], *arguments: object) -> list[str]:
    """The command that calls a module-level function with these arguments, as strings."""
    code = f"import sys; from {function.__module__} import {function.__name__} as f; f(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def _run(arguments: list[str], environment: Mapping[str, str]) -> tuple[float, int]:
    """Seconds, and the sum of the peak memory of the process and its descendants."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log, ExitStack() as stack:
        started = time.perf_counter()
        process = stack.enter_context(subprocess.Popen(arguments, stdout=log, stderr=log, env=environment))
        # On a thread, since `Popen.wait` with a timeout would oversleep by up to 50 ms.
        ending = stack.enter_context(ThreadPoolExecutor(1)).submit(process.wait)
        while not wait([ending], MEMORY_POLL_S if peaks else MEMORY_POLL_S / 5).done:
            with suppress(psutil.Error, OSError):
                for pid in (process.pid, *(each.pid for each in psutil.Process(process.pid).children(recursive=True))):
                    peaks[pid] = peak_bytes(pid) or peaks.get(pid, 0)
        seconds = time.perf_counter() - started
        if process.wait():
            log.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{log.read()[-3000:]}")
    return seconds, sum(peaks.values())


def peak_bytes(pid: int) -> int:
    """Unlike getrusage's, this peak is not inherited from the parent."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


_work: Callable[[], Any]


def warm(set_up: Callable[..., Callable[[], Any]], *arguments: object, warm_up: bool = True) -> Contender:
    """Without start-up. The module-level `set_up(*arguments)` returns the work, which returns its output."""

    @contextmanager
    def contender() -> Iterator[Callable[[], Turn]]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(_set_up, set_up, arguments, warm_up).result()
            yield lambda: process.submit(_take_turn).result()

    return contender


def _set_up(set_up: Callable[..., Callable[[], Any]], arguments: tuple[object, ...], warm_up: bool) -> None:
    global _work
    sys.path.append(str(PEERS))
    _work = set_up(*arguments)
    if warm_up:
        _work()


def _take_turn() -> Turn:
    started = time.perf_counter()
    output = _work()
    return Turn(time.perf_counter() - started, peak_bytes(os.getpid()), output)
