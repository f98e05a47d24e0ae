"""Read-ahead, and what becomes of it when its reader leaves."""

import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.core.calls import Call
from histoaudit.core.client import Client
from histoaudit.core.errors import CallCancelledError
from histoaudit.core.packs import put_pack
from histoaudit.core.parallel import map_ahead
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.server import serving
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.imaging.codec import decode, encode
from histoaudit.segmentation import servicer as segmentation
from histoaudit.v1.segmentation_pb2 import SegmentNucleiRequest
from tests.support.toy_services import settings_in

WITHIN_S = 60


@given(st.integers(0, 30), st.integers(0, 5), st.integers(0, 30))
def test_results_come_in_order_and_no_work_outlives_a_reader_that_leaves(count, ahead, wanted):
    started, ended = [], []

    def work(item):
        started.append(item)
        time.sleep(0.001 * (item % 3))
        ended.append(item)
        return item

    with ThreadPoolExecutor(3) as pool:
        with closing(map_ahead(pool, work, range(count), ahead)) as results:
            assert list(itertools.islice(results, wanted)) == list(range(min(count, wanted)))
        ended_by_then = sorted(ended)
    assert sorted(started) == ended_by_then
    assert len(started) <= wanted + ahead


def test_work_that_collects_its_own_abandoned_reader_goes_on():
    at_work, abandoned, went_on = (threading.Event() for _ in range(3))

    def work(item):
        if item == 1:
            at_work.set()
            abandoned.wait()
            readers.clear()  # as the garbage collector may, on any thread
            went_on.set()

    readers = [map_ahead(ThreadPoolExecutor(1), work, range(5), 2)]
    next(readers[0])
    at_work.wait()
    abandoned.set()
    assert went_on.wait(WITHIN_S)


def test_segmentation_answers_again_after_a_call_was_cancelled_while_its_store_was_slow(tmp_path, monkeypatch):
    servicer = segmentation.SegmentationServicer(settings_in(tmp_path, threads=1))
    store, image = servicer.store_of("local"), encode(np.full((64, 64, 3), 200, np.uint8), "png")
    _, tiles = put_pack(store, ({"x": 64 * n, "y": 0, "image": image} for n in range(8)), "tile", None)
    key = put_tile_list(store, tiles.assign(x=64 * tiles.index, y=0), TileRecipe(size_px=64))
    request, numbers = SegmentNucleiRequest(tiles=key, tenant="local"), itertools.count()

    def slowly(data):
        if next(numbers) in (1, 2):
            time.sleep(0.5)
            gc.collect()
        return decode(data)

    monkeypatch.setattr(segmentation, "decode", slowly)
    with serving({"segmentation": servicer}, "127.0.0.1:0") as address, Client({"segmentation": address}) as client:
        with Call().active() as first, pytest.raises(CallCancelledError):
            client.call(request, lambda done, total: first.end())
        time.sleep(1.5)
        with Call(timeout_s=WITHIN_S).active():
            assert not client.call(request).reused
