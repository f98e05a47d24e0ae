import gc
import json
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from histoaudit.api.services import connect
from histoaudit.core.addresses import require_protected
from histoaudit.core.calls import Call
from histoaudit.core.client import Client
from histoaudit.core.errors import CallCancelledError, HistoauditError, InputError, SlideError
from histoaudit.core.recipes import TileRecipe
from histoaudit.core.server import serving
from histoaudit.core.settings import Settings
from histoaudit.core.stages import read_manifest
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.prefect_server import temporary_server
from histoaudit.models.frozen import FrozenNetwork
from histoaudit.phantom.files import write_svs
from histoaudit.v1 import common_pb2
from histoaudit.v1.attribution_pb2 import ExplainTilesRequest
from histoaudit.v1.inference_pb2 import ScoreTilesRequest
from histoaudit.v1.statistics_pb2 import CompareModelsRequest
from histoaudit.v1.tiling_pb2 import SlideSource, TileSlideRequest
from histoaudit.v1.training_pb2 import TrainingRecipe, TrainModelRequest
from tests.support.cohorts import phantom_pixels
from tests.support.servers import free_port, services
from tests.support.toy_services import Waiting, settings_in, until

RECIPE = TileRecipe(size_px=64, mpp=1)


def tile_request(path):
    return TileSlideRequest(slide=SlideSource(path=str(path)), recipe=common_pb2.TileRecipe(size_px=64, mpp=1))


@pytest.fixture
def slide(tmp_path):
    (tmp_path / "slides").mkdir()
    write_svs(tmp_path / "slides" / "a.svs", phantom_pixels(), 1.0)
    return tmp_path / "slides" / "a.svs"


@pytest.fixture
def client(slide, tmp_path):
    with connect(Settings(store=str(tmp_path / "store"), slide_roots=[str(slide.parent)])) as connected:
        yield connected


@pytest.fixture
def tiles(client, slide, store):
    objects = read_manifest(store, client.call(tile_request(slide)).manifest, "tiling").objects
    kept = get_table(store, objects["grid"], "tile_grid").query("status == 'kept'")
    return kept.assign(tile_object=objects["tiles"], label=np.arange(len(kept)) % 2 == 0, slide="s", patient="p")


def train_request(store, tiles, epochs):
    key = put_tile_list(store, tiles, RECIPE, ["label"])
    lists = {"training_tiles": key, "validation_tiles": key}
    return TrainModelRequest(
        architecture="shufflenet_v2", initial_weights="random", recipe=TrainingRecipe(epochs=epochs), **lists
    )


def test_a_call_streams_progress_and_a_repeat_is_reused_until_the_file_changes(client, slide):
    heard = []

    first = client.call(tile_request(slide), lambda done, total: heard.append(total))
    second = client.call(tile_request(slide))
    write_svs(slide, phantom_pixels(1), 1.0)

    assert heard == [24]
    assert (first.reused, second.reused, second.manifest) == (False, True, first.manifest)
    assert not client.call(tile_request(slide)).reused


def test_only_allowed_folders_are_read_even_through_a_link(client, slide, tmp_path):
    outside = slide.rename(tmp_path / "outside.svs")
    slide.symlink_to(outside)

    for path in (outside, slide, slide.parent / ".." / "outside.svs"):
        with pytest.raises(InputError, match="SLIDE_ROOTS"):
            client.call(tile_request(path))


def test_errors_keep_their_kind_and_reason(client, slide):
    slide.write_bytes(b"not a slide")

    with pytest.raises(SlideError) as refused:
        client.call(tile_request(slide))
    with pytest.raises(InputError, match="architecture"):
        client.call(TrainModelRequest(architecture="os.system"))
    assert refused.value.reason == "unreadable_slide"


def test_a_model_scores_only_tiles_of_its_own_recipe(client, store, tiles):
    model = client.call(train_request(store, tiles, epochs=1)).manifest

    def score(recipe):
        return client.call(
            ScoreTilesRequest(models=[model], tiles=put_tile_list(store, tiles, recipe, ["slide", "patient"]))
        )

    objects = read_manifest(store, score(RECIPE).manifest, "scoring").objects
    tables = {name: get_table(store, key, "scores") for name, key in objects.items()}
    assert tables["patients"]["score"].item() == tables["slides"]["score"].item() == tables["tiles"]["score"].median()
    pd.testing.assert_frame_equal(tables["tiles"][["x", "y"]], tiles[["x", "y"]].reset_index(drop=True))
    with pytest.raises(InputError, match="model's recipe"):
        score(RECIPE.model_copy(update={"stain": "none"}))


def test_a_call_frees_its_networks_without_the_garbage_collector(client, store, tiles):
    def networks():
        return sum(type(each) is FrozenNetwork for each in gc.get_objects())

    listed = put_tile_list(store, tiles, RECIPE, ["slide", "patient"])
    gc.collect()
    gc.disable()
    try:
        before, model = networks(), client.call(train_request(store, tiles, epochs=1)).manifest
        client.call(ScoreTilesRequest(models=[model], tiles=listed))
        client.call(ExplainTilesRequest(model=model, tiles=listed))
        until(lambda: networks() == before, timeout_s=10)
    finally:
        gc.enable()


@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, CallCancelledError, ValueError])
def test_a_failed_call_frees_its_network_too(client, store, tiles, failure, monkeypatch):
    networks = []

    def step(learner, *_):
        networks.append(weakref.ref(learner.network))
        raise failure("stopped")

    monkeypatch.setattr("histoaudit.training.steps.Learner.step", step)
    gc.disable()
    try:
        with pytest.raises(HistoauditError):
            client.call(train_request(store, tiles, epochs=1))
        until(lambda: networks[0]() is None, timeout_s=10)
    finally:
        gc.enable()


def test_work_stops_when_its_caller_goes_away(slide, store, tiles, tmp_path):
    started = threading.Event()
    with connect(Settings(store=str(tmp_path / "store"))) as leaving, ThreadPoolExecutor(1) as pool:
        call = pool.submit(leaving.call, train_request(store, tiles, epochs=1000), lambda *_: started.set())
        assert started.wait(60)
        leaving.close()
        assert call.exception(60)
    for thread in [each for each in threading.enumerate() if each.name == "histoaudit-call"]:
        thread.join()

    assert not list(tmp_path.glob("store/local/manifests/*"))


def test_a_served_service_has_health_reflection_and_a_log_of_json_and_stacks_until_it_has_drained(tmp_path):
    log = tmp_path / "statistics.log"
    with services(["statistics"], {"HISTOAUDIT_STORE": str(tmp_path)}, tmp_path) as addresses:
        server = max(psutil.Process().children(), key=psutil.Process.create_time)
        server.send_signal(signal.SIGUSR1)
        until(lambda: re.search(r'File ".*/histoaudit", line \d+ in <module>', log.read_text()))
        channel = grpc.insecure_channel(addresses["statistics"])
        request = health_pb2.HealthCheckRequest(service="histoaudit.v1.StatisticsService")

        assert health_pb2_grpc.HealthStub(channel).Check(request).status == health_pb2.HealthCheckResponse.SERVING
        assert "histoaudit.v1.StatisticsService" in ProtoReflectionDescriptorDatabase(channel).get_services()
        with Client(addresses) as client, pytest.raises(InputError) as refused:
            client.call(CompareModelsRequest())

    plain = ("Serving", "Thread 0x", "Current thread 0x", '  File "')
    events = [json.loads(line) for line in log.read_text().splitlines() if line and not line.startswith(plain)]
    assert [each["event"] for each in events] == ["serving", "call", "draining"]
    assert (events[1]["reason"], refused.value.field) == ("invalid_value", "contenders")


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", "example.invalid:1"])
def test_only_loopback_addresses_are_accepted(address):
    with pytest.raises(InputError, match="not a loopback"):
        require_protected(address, None)


def test_the_flow_retries_until_a_service_is_back_and_waits_while_it_is_busy(slide, store, tmp_path, monkeypatch):
    from prefect import flow

    from histoaudit.flows.calls import RETRY_DELAYS_S, fan_out
    from histoaudit.flows.launch import connected
    from histoaudit.flows.session import Session

    port, attempts = free_port(), []
    env = {"HISTOAUDIT_STORE": str(tmp_path / "store"), "HISTOAUDIT_SLIDE_ROOTS": str(slide.parent)}
    client = Client({"tiling": f"127.0.0.1:{port}"})
    monkeypatch.setattr(client, "call", lambda *args, call=client.call: attempts.append(1) or call(*args))
    monkeypatch.setattr("histoaudit.core.patience.LONGEST_PAUSE_S", 0.01)
    busy = Waiting(settings_in(tmp_path, parallel_calls=1, queued_calls=0))

    def run_flow():
        with (
            temporary_server() as server,
            connected(server),
            Session(store, client).active(),
            Call(patience_s=600).active(),
        ):
            assert httpx.post(f"{server.api_url}/flow_runs/filter", json={}).status_code == 401
            return flow(lambda: fan_out("tiling", [tile_request(slide)])[0].manifest.stage, name="retrying")()

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run_flow)
        while len(attempts) < 2 and not result.done():
            time.sleep(0.1)
        with busy.queue.turn(), serving({"tiling": busy}, f"127.0.0.1:{port}"):
            until(lambda: len(busy.codes) > 2 * len(RETRY_DELAYS_S) or result.done())
            assert set(busy.codes) == {"RESOURCE_EXHAUSTED"}
        with services(["tiling"], env, tmp_path, port):
            assert result.result(120) == "tiling"
    assert len(attempts) > 1
