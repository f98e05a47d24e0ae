"""A full disk is named, and costs nothing that was finished."""

import os
import resource
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.chaos.study import write_study
from histoaudit.core.blobs import FolderBlobs
from histoaudit.core.errors import StoreError
from histoaudit.core.files import write_together
from histoaudit.core.garbage import collect
from histoaudit.core.packs import put_pack
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import Store
from histoaudit.flows.prefect_server import temporary_server
from histoaudit.imaging.damage import as_slide_error
from tests.support.cohorts import edit_study
from tests.support.disks import small_disk
from tests.support.needs import HISTOAUDIT, histoaudit
from tests.support.servers import empty_bucket, running_minio

MIB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 64) as made:
        yield made


@contextmanager
def files_limited_to(size_bytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def work(store, size_bytes):
    return Stage("toy", 1).run_once(
        store, {}, {"size": size_bytes}, lambda: Product({"out": store.put(bytes(size_bytes), "bin")})
    )


def test_a_full_store_is_named_and_can_be_reused_and_collected(disk):
    store = Store(FolderBlobs(disk.outside / "store"), "local")
    work(store, 2 * MIB)
    disk.fill(leaving_bytes=MIB // 2)

    with pytest.raises(StoreError, match=r"The store .*disk/store: .*No space left.*histoaudit gc") as caught:
        work(store, MIB)

    assert caught.value.reason == "no_room"
    disk.fill()
    assert work(store, 2 * MIB).reused
    assert collect(store, -1).removed.total() == 2  # so the failed write left nothing
    assert not work(store, MIB).reused


@pytest.mark.parametrize("size_bytes", [100, 20 * MIB])  # one request, and several
def test_a_full_minio_is_named_and_is_not_waited_for(disk, tmp_path, size_bytes):
    with running_minio(tmp_path, disk.enter, disk.inside) as server:
        store = Store.open(Settings(**empty_bucket(*server)))
        work(store, 10)
        disk.fill()

        with pytest.raises(StoreError, match=r"The store s3://.*is full"):
            work(store, size_bytes)


def test_a_full_temporary_folder_is_named(store, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    with pytest.raises(StoreError, match=f"temporary folder {tmp_path}: .*TMPDIR"), files_limited_to(8 * MIB):
        put_pack(store, ({"x": 0, "y": 0, "image": bytes(MIB)} for _ in range(20)), "tile", None)

    assert store.keys("") == []


def test_a_slide_is_not_left_out_for_a_full_disk():
    with pytest.raises(StoreError, match="No space left"), as_slide_error():
        Path("/dev/full").write_bytes(b"a copy of its header")


def test_prefect_does_not_start_in_a_full_temporary_folder(disk, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(disk.outside))
    disk.fill(leaving_bytes=MIB)

    with pytest.raises(StoreError, match="TMPDIR"), temporary_server():
        pass


def test_earlier_results_stay_whole_until_all_new_ones_fit(tmp_path):
    paths = [tmp_path / name for name in ("audit.json", "scores.parquet", "report.html")]
    write_together(dict.fromkeys(paths, lambda: b"old"))
    new = dict.fromkeys(paths, lambda: b"new") | {paths[1]: lambda: bytes(9 * MIB)}

    with pytest.raises(StoreError, match=r"scores\.parquet: .*Free some space"), files_limited_to(8 * MIB):
        write_together(new)

    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"] * 3


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """With the audit.json of an undisturbed run."""
    path = edit_study(write_study(folder := tmp_path_factory.mktemp("study")), training={"epochs": 1, "batch_size": 16})
    assert histoaudit("run", path, "--out", folder / "out").returncode == 0
    return path, (folder / "out" / "audit.json").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "named"), [("store", "The store {}"), ("out", "{}/"), ("tmp", "The temporary folder {}")]
)
def test_a_run_whose_disk_fills_goes_on_to_the_same_numbers(study, disk, tmp_path, place, named):
    places = {name: disk.inside / name if name == place else tmp_path / name for name in ("store", "out", "tmp")}
    seen = {name: disk.outside / name if name == place else path for name, path in places.items()}
    seen["tmp"].mkdir()
    command = [*disk.enter, HISTOAUDIT, "run", study[0], "--out", places["out"]]
    env = os.environ | {"HISTOAUDIT_STORE": str(places["store"]), "TMPDIR": str(places["tmp"])}
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as first:
        while len(finished := list(seen["store"].glob("local/slides/*/manifests/*.json"))) < 16:
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.05)
        disk.fill()
        said = first.stderr.read()
    assert (first.returncode, "Traceback" in said) == (1, False), said
    assert f"Error: {named.format(places[place])}" in said
    disk.make_room()

    second = subprocess.run(command, env=env, capture_output=True, text=True)

    assert second.returncode == 0, second.stderr
    assert int(second.stdout.split("reused ")[1].split(".")[0]) >= len(finished)
    assert (seen["out"] / "audit.json").read_bytes() == study[1]
