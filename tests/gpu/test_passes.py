"""The GPU's path against the CPU's results. Each test also runs on a CPU that is treated as a GPU.

On a host with only torch, torchvision, numpy, numba, pyarrow and pytest, `make test-gpu` runs this file.
"""

import functools

import numpy as np
import pytest
import torch

from benchmarks.speed.gpu import decode, encode, pictures
from histoaudit.attribution.explaining import explaining_pass
from histoaudit.attribution.guided_gradcam import GuidedGradCam
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.inference import device_edits
from histoaudit.inference.copies import MAX_LOGIT_ERROR, Edit, Runner, as_stored
from histoaudit.models.device import on_device
from histoaudit.models.feeding import decoded_on_device, decoded_on_host, prefetched
from histoaudit.models.networks import Scorer, as_input, new_network
from histoaudit.models.passes import in_batches
from histoaudit.training.steps import Learner, quickest_load

CPU, SIZE_PX, COUNT = torch.device("cpu"), 32, 40
TILES = [encode(each) for each in pictures(None, COUNT, SIZE_PX)]
PIXELS = torch.from_numpy(np.stack([decode(each) for each in TILES]))
STORED = as_stored("score", TILES, decode)
BRIGHTNESS = PIXELS.float().mean((1, 2, 3)).numpy()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr("histoaudit.models.passes.is_accelerator", lambda _: True)
    return torch.device(request.param)


def run(device, job):
    return on_device(device.type, 1, lambda _: job())


def brightness(images):
    return images.float().mean((1, 2, 3))


def in_half(images):
    return torch.is_autocast_enabled(images.device.type)


@functools.cache
def settled(architecture):
    """With random weights a deep network magnifies rounding as no trained one does, so its branches are damped."""
    network = new_network(architecture, None, torch.Generator().manual_seed(0))
    for name, module in network.named_modules():
        module.momentum = 1.0
        if isinstance(module, torch.nn.BatchNorm2d):
            module.bias.data.fill_(1)
            module.weight.data.fill_(0.2 if name.endswith("bn2") else 1)
    with torch.no_grad():
        network(as_input(PIXELS, CPU))
    return network.eval()


@pytest.mark.parametrize("architecture", ["resnet18", "shufflenet_v2"])
def test_scores_come_in_half_precision_and_within_the_tolerance_of_the_cpus(device, architecture):
    network = settled(architecture)
    runner = Runner(Scorer(network, device).score, device, SIZE_PX, gives_logits=True)
    expected = network(as_input(PIXELS, CPU)).detach().numpy()

    chosen = run(device, lambda: runner.chosen_pass(STORED, COUNT))
    scores = run(device, lambda: np.concatenate(list(chosen.over(range(COUNT)))))

    assert chosen.name.startswith("fp16")
    assert 0 < np.abs(scores - expected[:, 0]).max() < min(MAX_LOGIT_ERROR, 0.1 * expected.std())


def test_maps_are_within_the_tolerance_of_the_cpus(device):
    def maps(on, tiles):
        explainer, load = GuidedGradCam(Scorer(settled("shufflenet_v2"), on)), decoded_on_host(TILES, decode, on)
        chosen = explaining_pass(explainer, load, tiles, SIZE_PX, None, on)
        return np.concatenate([each for each, _ in chosen.over(range(8))], dtype=float)

    found, expected = run(device, lambda: maps(device, COUNT)), maps(CPU, 8)  # too few for any but the exact pass

    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def fails(rows, device):
    raise RuntimeError("no decoder")


@pytest.mark.parametrize(
    ("half_error", "on_device", "way"),
    [
        (0, lambda rows, device: PIXELS[list(rows)].to(device), "fp16, pixels made on the device"),
        (0, lambda rows, device: PIXELS[list(rows)].to(device) + 1, "fp16"),
        (0, fails, "fp16"),
        (2 * MAX_LOGIT_ERROR, lambda rows, device: PIXELS[list(rows)].to(device), "fp32"),
    ],
)
def test_a_way_that_misses_the_tolerance_is_not_taken(device, half_error, on_device, way):
    runner = Runner(
        lambda images: brightness(images) + half_error * in_half(images), device, SIZE_PX, gives_logits=True
    )
    edit = Edit(STORED.names, STORED.copies_of, on_device)

    assert runner.chosen_pass(edit, COUNT).name == way
    np.testing.assert_allclose(runner.results(edit, COUNT)[:, 0], BRIGHTNESS, atol=1e-4)


def test_the_tolerance_shrinks_with_the_spread_of_the_scores_and_features_get_none(device):
    def network(images):
        return brightness(images) / 1000 + MAX_LOGIT_ERROR / 2 * in_half(images)

    assert Runner(network, device, SIZE_PX, gives_logits=True).chosen_pass(STORED, COUNT).name == "fp32"
    assert Runner(brightness, device, SIZE_PX).chosen_pass(STORED, COUNT).name == "fp32"


@pytest.mark.parametrize("says_so", [False, True])
def test_a_tile_outside_the_sample_that_overflows_is_scored_in_fp32(device, says_so):
    def network(images):
        overflows = (images == PIXELS[1].to(device)).flatten(1).all(1) & in_half(images)
        if says_so and overflows.any():
            raise InputError("not a number")
        return brightness(images).masked_fill(overflows, torch.inf)

    runner, edit = Runner(network, device, SIZE_PX, gives_logits=True), Edit(STORED.names, STORED.copies_of)

    assert runner.chosen_pass(edit, COUNT).name == "fp16"
    np.testing.assert_allclose(runner.results(edit, COUNT)[:, 0], BRIGHTNESS, atol=1e-4)


@pytest.mark.parametrize("copies", [1, 5])
def test_batches_shrink_when_memory_runs_out_and_no_tile_is_lost(device, copies, monkeypatch):
    monkeypatch.setattr("histoaudit.models.passes.GPU_BATCH_PIXELS", 16 * SIZE_PX**2)
    sizes = []

    def network(images):
        if sizes and len(images) > 3:
            if device.type == "cuda":
                torch.empty(1 << 45, device=device)
            raise torch.OutOfMemoryError
        sizes.append(len(images))
        return brightness(images)

    edit = Edit(tuple("abcde"[:copies]), lambda row: np.stack([PIXELS[row].numpy() - n for n in range(copies)]))

    results = Runner(network, device, SIZE_PX).results(edit, COUNT)

    np.testing.assert_allclose(results, BRIGHTNESS[:, None] - np.arange(copies), atol=1e-4)
    assert (sizes[0] >= 15, max(sizes[1:]), sum(sizes)) == (True, 2, COUNT * copies)


def test_a_tile_that_never_fits_is_an_error_with_a_remedy(device):
    def network(images):
        raise torch.OutOfMemoryError

    with pytest.raises(HistoauditError, match=r"ran out of memory.*size_px"):
        run(device, lambda: Runner(network, device, SIZE_PX).results(STORED, COUNT))


def test_prefetched_batches_are_the_tiles_in_order(device):
    def fetched(load):
        return torch.cat(list(prefetched(load, in_batches(range(COUNT), 3), device, 4))).cpu()

    assert torch.equal(fetched(decoded_on_host(TILES, decode, device)), PIXELS)
    assert (fetched(decoded_on_device(TILES, device)).float() - PIXELS).abs().mean((1, 2, 3)).max() < 4


@pytest.mark.parametrize(("error_levels", "is_taken"), [(1, True), (9, False), (None, False)])
def test_training_takes_the_devices_decoder_only_if_it_works(device, error_levels, is_taken, monkeypatch):
    def on_the_device(rows):
        return fails(rows, device) if error_levels is None else PIXELS[list(rows)].to(device) - error_levels

    monkeypatch.setattr("histoaudit.training.steps.decoded_on_device", lambda *_: on_the_device)

    assert (quickest_load(TILES, decode, device) is on_the_device) == is_taken


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_edits_equal_the_cpus():
    def edited(on):
        tiles, shifts = PIXELS.to(on), torch.randint(4, 28, (COUNT, 2, 8, 2), generator=torch.Generator()).to(on)
        copies = (
            device_edits.with_hue_of(tiles, tiles.flip(0), (torch.eye(256, dtype=torch.float64) + 1e-3).to(on)),
            *device_edits.with_flat_glass(tiles, 150, (240, 240, 240)),
            *device_edits.masked_and_controls(tiles, tiles[..., 0] < 90, shifts, 150, 2, 4, 2.0).unbind(1),
        )
        return torch.stack(copies).cpu().int()

    assert (edited("cuda") - edited(CPU)).abs().max() <= 1


def test_training_separates_the_classes(device):
    network, labels = new_network("shufflenet_v2", None, torch.Generator().manual_seed(0)), np.arange(COUNT) % 2 == 1
    learner = Learner(network, 1e-3, device)

    run(device, lambda: [learner.step(PIXELS.to(device), labels, np.zeros((COUNT, 2), bool)) for _ in range(8)])

    logits = network.cpu()(as_input(PIXELS, CPU))[:, 0].detach().numpy()
    assert ((logits > 0) == labels).mean() > 0.9
