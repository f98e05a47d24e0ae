import errno
import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.core.errors import InputError, StoreError, UnavailableError
from histoaudit.core.files import atomic_write
from histoaudit.core.pack_files import PACK_SCHEMA, write_pack
from histoaudit.core.packs import PackedImages, put_pack
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Manifest, Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table, put_table
from tests.support.servers import free_port

SLIDE = "ab" * 32


def test_an_object_is_named_by_its_bytes_under_its_slide(any_store):
    key = any_store.put(b"0123456789", "bin", SLIDE)

    assert key == f"local/slides/{SLIDE}/objects/{hashlib.sha256(b'0123456789').hexdigest()}.bin"
    assert any_store.get(key) == b"0123456789"
    assert any_store.get_range(key, 3, 4) == b"3456"


def test_a_missing_object_is_an_error_not_an_empty_one(any_store):
    key = any_store.key("objects", "0" * 64, "bin")

    assert not any_store.exists(key)
    with pytest.raises(StoreError, match="not in the store"):
        any_store.get(key)


def test_racing_writers_leave_a_whole_object(any_store):
    data = np.random.default_rng(0).bytes(6 << 20)

    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda _: any_store.get(any_store.put(data, "bin")), range(4)))

    assert all(each == data for each in read)


@pytest.mark.parametrize(
    "key", ["local/../x", f"other/objects/{SLIDE}.bin", f"local/objects/../../{SLIDE}.bin", "/tmp/x", ""]
)
def test_keys_outside_the_tenant_are_refused(store, key):
    with pytest.raises(InputError, match="not a key"):
        store.get(key)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")

    def write_half():
        with atomic_write(path) as file:
            file.write(b"half")
            raise OSError(28, "No space left on device")

    with pytest.raises(StoreError, match="No space left"):
        write_half()
    assert [(each.name, each.read_bytes()) for each in tmp_path.iterdir()] == [("result", b"old")]


def test_a_changed_byte_is_noticed_in_whole_and_in_ranged_reads(store, tmp_path):
    key, locators = put_pack(store, [{"x": 0, "y": 0, "image": b"tile one"}], "tile", SLIDE)
    path = tmp_path / "store" / key
    path.write_bytes(path.read_bytes().replace(b"tile one", b"tile 0ne"))

    with pytest.raises(StoreError, match="damaged"):
        store.get(key)
    with pytest.raises(StoreError, match="damaged"):
        PackedImages(store, locators, "tile")[0]


@given(st.lists(st.binary(min_size=1, max_size=300), max_size=40), st.sampled_from([1, 250]))
def test_a_pack_is_plain_parquet_and_its_offsets_find_each_image(images, repeats):
    images = images * repeats  # up to three row groups
    file = io.BytesIO()

    located = write_pack(file, ({"x": i, "y": 0, "image": image} for i, image in enumerate(images)), PACK_SCHEMA)

    data = file.getvalue()
    assert [data[start : start + n] for start, n in zip(located["offset"], located["length"], strict=True)] == images
    assert pq.read_table(file)["image"].to_pylist() == images


def test_large_images_are_read_back_by_range(any_store):
    images = [np.random.default_rng(i).bytes(3 << 20) for i in range(5)]

    _, locators = put_pack(any_store, ({"x": 0, "y": 0, "image": image} for image in images), "tile", None)

    packed = PackedImages(any_store, locators, "tile")
    assert [packed[row] for row in (4, 0, 3)] == [images[4], images[0], images[3]]


def packs_of(store, count, most_bytes):
    """Images of any length in two packs, and their locators."""
    rng = np.random.default_rng(0)
    images = [rng.bytes(length) for length in rng.integers(1, most_bytes, 2 * count)]
    rows = [{"x": 0, "y": 0, "image": image} for image in images]
    return images, pd.concat([put_pack(store, half, "tile", None)[1] for half in (rows[:count], rows[count:])])


def test_any_choice_of_images_is_read_right_in_any_order(store):
    images, locators = packs_of(store, 20, 200_000)
    stretches = st.lists(st.builds(range, st.integers(0, 39), st.integers(1, 40), st.integers(1, 3)), max_size=4)

    @given(stretches, st.lists(st.integers(0, 1000)))
    def check(listed, jumps):
        chosen = [0, *(row for stretch in listed for row in stretch)]
        packed = PackedImages(store, locators.iloc[chosen], "tile")
        order = [*(each % len(chosen) for each in jumps), *range(len(chosen))]
        assert [packed[row] for row in order] == [images[chosen[row]] for row in order]

    check()


def test_reading_in_order_takes_few_requests_and_reading_at_random_few_bytes(store):
    images, locators = packs_of(store, 1000, 40_000)

    def requests_for(rows):
        with mock.patch.object(store, "get_range", wraps=store.get_range) as get_range:
            packed = PackedImages(store, locators, "tile")
            assert [packed[row] for row in rows] == [images[row] for row in rows]
        return [call.args[2] for call in get_range.call_args_list]

    assert len(requests_for(range(2000))) < 50
    assert sum(requests_for(np.random.default_rng(0).permutation(2000).tolist())) < 2 * sum(map(len, images))


def test_a_changed_byte_inside_a_span_is_noticed(store, tmp_path):
    key, locators = put_pack(store, [{"x": 0, "y": 0, "image": b"tile %d" % n} for n in range(3)], "tile", SLIDE)
    path = tmp_path / "store" / key
    path.write_bytes(path.read_bytes().replace(b"tile 2", b"tile 3"))
    packed = PackedImages(store, locators, "tile")

    assert [packed[0], packed[1]] == [b"tile 0", b"tile 1"]
    with pytest.raises(StoreError, match="damaged"):
        packed[2]


def test_a_stage_runs_again_only_when_something_changed(store, tmp_path):
    def run(version=1, source="a", size=1):
        return Stage("toy", version).run_once(
            store, {"source": source}, {"size": size}, lambda: Product({"out": store.put(b"x", "bin")})
        )

    first = run()
    assert (first.reused, run().reused) == (False, True)
    assert [run(version=2).reused, run(source="b").reused, run(size=2).reused] == [False] * 3
    (tmp_path / "store" / first.manifest.objects["out"]).unlink()
    assert not run().reused


def test_a_stage_that_fails_leaves_no_manifest(store, tmp_path):
    def compute():
        store.put(b"half of it", "bin")
        raise InputError("no")

    with pytest.raises(InputError):
        Stage("toy", 1).run_once(store, {}, {}, compute)
    assert not list(tmp_path.glob("store/**/manifests/*"))


def test_a_later_format_and_a_wrong_kind_are_refused(store):
    with pytest.raises(StoreError, match="Upgrade"):
        store.get_json(store.put(json.dumps({"format": 2}).encode(), "json"), Manifest)
    with pytest.raises(InputError, match="kind 'scores'"):
        get_table(store, put_table(store, pd.DataFrame({"a": [1]}), "slides"), "scores")


@pytest.mark.parametrize(
    ("change", "named"), [({"s3_secret_key": "wrong-secret"}, "SECRET_KEY"), ({"store": "s3://absent"}, "bucket")]
)
def test_wrong_s3_settings_are_named(s3_settings, change, named):
    with pytest.raises(InputError, match=named):
        Store.open(Settings(**s3_settings | change)).put(b"x", "bin")


def test_a_store_that_is_down_may_be_retried(s3_settings):
    store = Store.open(Settings(**s3_settings | {"s3_endpoint": f"http://127.0.0.1:{free_port()}"}))

    with pytest.raises(UnavailableError):
        store.put(b"x", "bin")


def test_a_disk_without_hard_links_keeps_the_first_file_too(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", mock.Mock(side_effect=PermissionError(errno.EPERM, "no links")))

    for content in (b"first", b"second"):
        with atomic_write(tmp_path / "file", keep_existing=True) as file:
            file.write(content)

    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]
