"""A changed byte is noticed wherever it lies, and what can be made anew is."""

import hashlib
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import predict, verify_store
from histoaudit.core.errors import InputError, RefusedError, StoreError
from histoaudit.core.packs import PackedImages, put_pack
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.repair import MAX_REPAIRS, repairing
from histoaudit.core.seals import BLANK_SEAL, is_intact, sealed
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Manifest, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.uploads import BLOCK_BYTES, PART_BYTES, find_upload, read_upload
from histoaudit.gateway.receiving import receive, upload_status
from histoaudit.v1.gateway_pb2 import UploadFileRequest
from tests.support.damage import flip, overwrite
from tests.support.models import put_network, register
from tests.support.servers import empty_bucket, running_minio

IMAGES = [b"first image", b"second image"]


class Packing:
    """A stage whose one object is read by range."""

    def __init__(self, store):
        self.store, self.computed = store, 0

    def compute(self):
        self.computed += 1
        self.key, self.locators = put_pack(self.store, ({"x": 0, "y": 0, "image": i} for i in IMAGES), "tile", None)
        return Product({"pack": self.key}, {"count": 2})

    def run(self):
        return Stage("packing", 1).run_once(self.store, {}, {}, self.compute)

    def images(self):
        self.run()
        return [PackedImages(self.store, self.locators, "tile")[row] for row in (0, 1)]


@given(st.binary(max_size=40), st.integers(0, 200), st.integers(1, 255))
def test_a_seal_covers_every_byte_and_itself(rest, place, change):
    data = sealed(b"{" + BLANK_SEAL.encode() + rest)
    changed = bytearray(data)
    changed[place % len(data)] ^= change

    assert (is_intact(data), is_intact(bytes(changed)), is_intact(data[:-1])) == (True, False, False)


def test_a_manifest_with_any_byte_changed_is_made_anew(store, tmp_path):
    stage = Packing(store)
    first = stage.run()
    path = tmp_path / "store" / first.key

    for place in range(0, path.stat().st_size, 11):
        flip(path, place=place)
        again = stage.run()
        assert (again.reused, again.manifest) == (False, first.manifest)


@pytest.mark.parametrize("harm", [lambda data: data.replace(b"second", b"sec0nd"), lambda data: data[:8]])
def test_a_range_that_is_damaged_or_cut_off_is_made_anew_once(any_store, harm):
    stage = Packing(any_store)
    manifest = stage.run().key
    overwrite(any_store, stage.key, harm)
    any_store.touch(manifest)  # so that only its bytes give the object away

    assert repairing(stage.images) == IMAGES
    assert (stage.images(), stage.computed, any_store.keys("damaged")) == (IMAGES, 2, [])


def test_an_object_that_rots_on_minios_own_disk_is_made_anew(tmp_path):
    data = np.random.default_rng(0).bytes(3 << 20)

    with running_minio(tmp_path) as server:
        store = Store.open(Settings(**empty_bucket(*server)))

        def read():
            made = Stage("toy", 1).run_once(store, {}, {}, lambda: Product({"out": store.put(data, "bin")}))
            return made.reused, store.get(made.manifest.objects["out"])

        read()
        flip(next(tmp_path.rglob("part.1")))

        assert repairing(read) == (False, data)


def test_a_rerun_reads_only_the_objects_that_were_written_to(store, tmp_path, monkeypatch):
    stage, read = Packing(store), []
    stage.run()
    check = Store.is_intact
    monkeypatch.setattr(Store, "is_intact", lambda self, key: read.append(key) or check(self, key))

    assert (stage.run().reused, read) == (True, [])
    time.sleep(0.02)  # a file system's clock is coarse
    flip(tmp_path / "store" / stage.key, keep_time=False)
    assert (stage.run().reused, read) == (False, [stage.key])


def test_of_two_that_compute_a_stage_at_once_both_get_the_first_result(any_store):
    """Two trainings of one fold on GPUs give different weights, and the first may already be scoring."""

    def train(weights, meanwhile=lambda: None):
        def compute():
            meanwhile()
            return Product({"weights": any_store.put(weights, "bin")})

        return Stage("toy", 1).run_once(any_store, {}, {}, compute).manifest.objects["weights"]

    slower = train(b"slower", meanwhile=lambda: train(b"first"))

    assert any_store.get(slower) == any_store.get(train(b"later")) == b"first"


def test_a_reader_at_fault_costs_nothing(store):
    stage = Packing(store)
    stage.run()

    with pytest.raises(StoreError, match="damaged"):
        PackedImages(store, stage.locators.assign(tile_crc32=1), "tile")[0]

    assert (stage.images(), stage.computed) == (IMAGES, 1)


@pytest.mark.parametrize(("names", "attempts"), [(lambda n: "a", 2), (str, MAX_REPAIRS + 1)])
def test_repairs_end_when_they_do_not_help(names, attempts):
    made, checks = [], []

    def work():
        made.append(1)
        raise StoreError(names(len(made)), "damaged_object")

    with pytest.raises(StoreError):
        repairing(work, lambda: checks.append(1))
    assert (len(made), len(checks)) == (attempts, attempts - 2)


def test_a_damaged_secret_gives_no_other_pseudonyms(store, tmp_path):
    store.pseudonym("patient", "P1")
    flip(tmp_path / "store" / "local" / "pseudonyms.key", place=120)

    with pytest.raises(StoreError, match="Restore it from a backup"):
        Store(store._blobs, "local").pseudonym("patient", "P1")
    assert verify_store(tmp_path).damaged == ["local/pseudonyms.key"]


def test_a_damaged_upload_is_refused_by_range_too_and_can_be_sent_again(store, tmp_path):
    data = np.random.default_rng(0).bytes(PART_BYTES + BLOCK_BYTES + 5)
    first = UploadFileRequest(sha256=(sha256 := hashlib.sha256(data).hexdigest()), size_bytes=len(data))
    receive(store, first, [data])
    for start, length in [(0, 1), (BLOCK_BYTES - 1, 2), (PART_BYTES - 3, BLOCK_BYTES + 7), (len(data) - 1, 9)]:
        assert b"".join(read_upload(store, sha256, start, length)) == data[start : start + length]
    flip(tmp_path / "store" / find_upload(store, sha256).parts[1], place=7)

    with pytest.raises(RefusedError, match="Upload it again"):
        list(read_upload(store, sha256, PART_BYTES + 5, 4))

    assert not upload_status(store, sha256).complete
    receive(store, first, [data])
    assert b"".join(read_upload(store, sha256)) == data


def test_an_upload_that_has_lost_a_part_starts_again(store):
    data = bytes(PART_BYTES + 5)
    first = UploadFileRequest(sha256=(sha256 := hashlib.sha256(data).hexdigest()), size_bytes=len(data))
    first.offset_bytes = receive(store, first, [data[:PART_BYTES]]).stored_bytes
    store.delete_folder(f"slides/{sha256}/objects")

    with pytest.raises(InputError, match="again from its start"):
        receive(store, first, [data[PART_BYTES:]])

    assert upload_status(store, sha256).stored_bytes == 0


@pytest.mark.parametrize("part", ["weights", "card", "manifest"])
def test_a_damaged_registered_model_scores_nothing(store, tmp_path, monkeypatch, part):
    monkeypatch.setenv("HISTOAUDIT_STORE", str(tmp_path / "store"))
    (tmp_path / "slide.png").write_bytes(b"never read")
    recipe = TileRecipe(size_px=64)
    manifest = put_network(store, recipe, 0, "shufflenet_v2")
    register(store, "mine", [manifest], recipe)
    flip(tmp_path / "store" / (key := store.get_json(manifest, Manifest).objects.get(part, manifest)))

    with pytest.raises(StoreError, match=r"'mine' is damaged.*--replace"):
        predict([tmp_path / "slide.png"], tmp_path / "out", model="mine")

    found = verify_store()
    assert (found.damaged, found.damaged_models, store.exists(key)) == ([key], ["mine"], True)
