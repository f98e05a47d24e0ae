"""What becomes of an earlier run's tables when a gateway's results are fetched to the same folder."""

import hashlib
from types import SimpleNamespace

import pytest

from histoaudit.cli.remote import fetch_results
from histoaudit.core.errors import NotFoundError
from histoaudit.core.files import write_atomically
from histoaudit.v1 import gateway_pb2 as pb

KEY, EDITED = "paper/reread_detection_0_key.csv", "paper/table_2.csv"
DROPPED = {"paper/table_3.csv", "shared/paper/figure_2.png"}
RENEWED = {"audit.json", "paper/table_1.csv"}


class Finished:
    """An operation, each of whose files holds its own name."""

    def __init__(self, name, files):
        self.name, self.files = name, files

    def result(self):
        files = [pb.ResultFile(name=name, sha256=hashlib.sha256(name.encode()).hexdigest()) for name in self.files]
        return pb.AuditResponse(files=files)

    def fetch_all(self, folder):
        for name in self.files:
            write_atomically(folder / name, name.encode())
        return [folder / name for name in self.files]


@pytest.mark.parametrize("still_on_gateway", [True, False])
def test_a_table_that_the_new_run_lacks_goes_only_if_the_gateway_has_its_bytes(tmp_path, still_on_gateway):
    first = Finished("operations/1", {KEY, EDITED, *DROPPED, *RENEWED})

    def operation(name):
        if name != first.name or not still_on_gateway:
            raise NotFoundError("No such operation.")
        return first

    gateway = SimpleNamespace(operation=operation)
    fetch_results(gateway, first, tmp_path)
    (tmp_path / EDITED).write_text("a note")

    fetch_results(gateway, Finished("operations/2", RENEWED), tmp_path)

    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")}
    assert left == {"operation.txt", KEY, EDITED, *RENEWED} | (set() if still_on_gateway else DROPPED)


def test_a_gateways_results_are_not_viewed_as_an_earlier_local_runs(tmp_path):
    (tmp_path / "viewer.json").write_text("{}")

    fetch_results(SimpleNamespace(operation=None), Finished("operations/1", RENEWED), tmp_path)

    assert not (tmp_path / "viewer.json").exists()
