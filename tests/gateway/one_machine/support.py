"""What the tests of `serve all` share."""

import itertools
import sqlite3
import time
from contextlib import closing

import psutil

from histoaudit.v1 import gateway_pb2 as pb
from tests.support.gateway import TENANT
from tests.support.slides import skin, write_tiff

MARKER = "Zq7marker"
UNFINISHED = 4
_numbers = itertools.count()


def new_slide(folder, pixels=None, mpp=0.5):
    """With bytes of its own, so that nothing of it is cached, and the marker in its name and description."""
    number = next(_numbers)
    description = f"Aperio Image Library\n{number}|AppMag = 20|MPP = {mpp}|Filename = {MARKER}|Patient = {MARKER}"
    return write_tiff(folder / f"{MARKER}-{number}.svs", [skin() if pixels is None else pixels], description)


def metadata(operation):
    operation.metadata.Unpack(found := pb.OperationMetadata())
    return found


def until_step(caller, operation, step):
    while metadata(operation := caller.get(operation)).step != step:
        assert not operation.done, operation
        time.sleep(0.05)


def child(gateway, module):
    (found,) = [each for each in psutil.Process(gateway.process.pid).children() if module in " ".join(each.cmdline())]
    return found


def flow_runs(gateway, operation):
    database = f"file:{gateway.folder}/store/.gateway/prefect.db?mode=ro"
    with closing(sqlite3.connect(database, uri=True)) as records:
        query = "select state_type from flow_run where idempotency_key = ?"
        return [state for (state,) in records.execute(query, [operation.name.partition("/")[2]])]


def stored(gateway):
    return {each for each in (gateway.folder / "store" / TENANT).rglob("*") if each.is_file()}
