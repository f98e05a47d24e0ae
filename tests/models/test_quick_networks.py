"""The quick ways to run a network compute what the plain ones do."""

import functools

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from histoaudit.core.model_card import GivenCard, NetworkSource
from histoaudit.imaging.codec import encode
from histoaudit.inference import edits
from histoaudit.inference.copies import median_of
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.convolutions import Convolution
from histoaudit.models.device import on_device
from histoaudit.models.given import Network
from histoaudit.models.given_scorer import GivenScorer, probe_tiles
from histoaudit.models.networks import Scorer, new_network
from tests.support.cohorts import phantom_pixels

CPU = torch.device("cpu")
tissue = functools.cache(phantom_pixels)


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 5), st.sampled_from([3, 64, 70]), st.integers(1, 23), st.integers(1, 23)),
    kernel_and_stride=st.sampled_from([(3, 1), (3, 1), (3, 2), (1, 1)]),
    relu=st.booleans(),
    has_shortcut=st.booleans(),
    threads=st.integers(1, 2),
)
def test_a_convolution_is_as_exact_as_fp32(shape, kernel_and_stride, relu, has_shortcut, threads):
    (kernel, stride), generator = kernel_and_stride, torch.Generator().manual_seed(0)
    inputs, weight, bias = (
        torch.randn(each, generator=generator) for each in (shape, (67, shape[1], kernel, kernel), 67)
    )
    expected = nn.functional.conv2d(inputs.double(), weight.double(), bias.double(), stride, kernel // 2)
    shortcut = torch.randn(expected.shape, generator=generator) if has_shortcut else None
    expected = expected if shortcut is None else expected + shortcut
    convolution = Convolution(weight, bias, stride, kernel // 2, relu=relu)

    found = on_device("cpu", threads, lambda _: convolution(inputs, shortcut))

    assert (found - (expected.relu() if relu else expected)).abs().max() < 1e-5 * expected.abs().max()


def test_a_convolutions_gradient_is_torchs():
    torch.manual_seed(0)
    inputs, weight, above = (
        torch.randn(2, 64, 9, 14, requires_grad=True),
        torch.randn(70, 64, 3, 3),
        torch.randn(2, 70, 9, 14),
    )

    (found,) = torch.autograd.grad(Convolution(weight, torch.zeros(70), 1, 1)(inputs), inputs, above)

    (expected,) = torch.autograd.grad(nn.functional.conv2d(inputs, weight, padding=1), inputs, above)
    assert 0 < (found - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("architecture", ["resnet18", "shufflenet_v2"])
def test_a_tile_gets_the_same_score_with_any_threads_and_in_any_batch(architecture, monkeypatch):
    monkeypatch.setattr("histoaudit.models.passes.CORE_BATCH_PIXELS", 3 * 48**2)
    ensemble = Ensemble([Scorer(new_network(architecture, None, torch.Generator().manual_seed(0)), CPU)], 48)
    tiles = [encode(tissue()[64:112, x : x + 48], "png") for x in range(64, 204, 20)]

    one, three = (on_device("cpu", threads, lambda _: ensemble.score(tiles)) for threads in (1, 3))

    np.testing.assert_array_equal(one, three)
    np.testing.assert_allclose([ensemble.score([tile])[0] for tile in tiles], one, rtol=1e-5)
    assert len(set(one)) == len(tiles)


def test_the_median_is_numpys_and_hides_no_overflow():
    logits = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))
    for count in range(1, 6):
        np.testing.assert_array_equal(median_of(list(logits[:count])), np.median(logits[:count].numpy(), axis=0))

    logits[0, :2] = torch.tensor([torch.inf, torch.nan])

    assert median_of(list(logits)).isnan().tolist() == [True] * 2 + [False] * 5


class Small(nn.Module):
    def __init__(self, pooled=lambda x: x.mean((2, 3))):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 64, 4, 4),
            nn.Conv2d(64, 64, 3, padding=1, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, 8, 3, padding=2, dilation=2),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(8, 1, (1, 3), padding="same"),
        )
        self.pooled = pooled

    def forward(self, inputs):
        return self.pooled(self.layers(inputs))


class Viewing(Small):
    def forward(self, inputs):
        return self.layers[:2](inputs).view(len(inputs), -1).mean(1)


class ByLayout(Small):
    def forward(self, inputs):
        return super().forward(inputs) + self.layers[0](inputs).is_contiguous()


class SureByLayout(ByLayout):
    def forward(self, inputs):
        return super().forward(inputs) - 20


class FlatOnTheProbe(ByLayout):
    def forward(self, inputs):
        return super().forward(inputs) * is_glass(inputs)[:, None]


class ViewingGlass(Viewing):
    def forward(self, inputs):
        return (Viewing if is_glass(inputs).any() else Small).forward(self, inputs)


def is_glass(inputs):
    return inputs.mean((1, 2, 3)) > 0.9


def given_scorer(network, name="", output="logit"):
    source = NetworkSource(form="torchvision" if name else "factory", name=name)
    card = GivenCard(source=source, size_px=40, mpp=1, normalised=False, mean=(0, 0, 0), std=(1, 1, 1), output=output)
    return GivenScorer(Network(network.eval()), card, CPU)


@pytest.mark.parametrize(
    ("build", "name", "is_quickened"),
    [
        (Small, "", True),
        (Viewing, "", False),
        (ByLayout, "", False),
        (SureByLayout, "", False),
        (FlatOnTheProbe, "", False),
        (ViewingGlass, "", True),
        (lambda: torchvision.models.shufflenet_v2_x1_0(num_classes=1), "shufflenet_v2_x1_0", True),
    ],
)
@torch.inference_mode()
def test_a_given_model_is_quickened_only_if_its_scores_stay(build, name, is_quickened):
    torch.manual_seed(0)
    plain, tiles = given_scorer(build(), name), probe_tiles(40)[::-1].copy()
    tiles[0] = 255
    before = plain.score(tiles)

    quick = plain.quickened(plain.probe())

    assert (quick is not plain) == is_quickened
    assert quick.is_thread_safe == bool(name)
    torch.testing.assert_close(quick.score(tiles), before)
    assert torch.equal(plain.score(tiles), before)


def test_a_model_that_gives_probabilities_is_never_run_in_half_precision(monkeypatch):
    monkeypatch.setattr("histoaudit.models.passes.is_accelerator", lambda _: True)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1), nn.Sigmoid())
    network[2].load_state_dict({"weight": torch.full((1, 3), 20 / 3), "bias": torch.tensor([-10.0])})
    levels = np.array([100, 240, *range(100, 150)], np.uint8)  # the one sure tile is outside the checked sample
    tiles = [encode(np.full((40, 40, 3), level), "png") for level in levels]

    scores = Ensemble([given_scorer(network, output="probability")], 40).score(tiles)

    np.testing.assert_allclose(scores, levels / 255 * 20 - 10, atol=0.01)


@settings(max_examples=12)
@given(seed=st.integers(0, 1000), side=st.integers(33, 70), mpp=st.sampled_from([0.25, 0.5, 0.9, 4]), raw=st.booleans())
def test_edits_in_torch_equal_those_in_numpy(seed, side, mpp, raw):
    rng = np.random.default_rng(seed)

    def crops():
        return [tissue()[y : y + side, x : x + side] for y, x in rng.integers(0, 120, (3, 2))]

    names = ("tile", "donor", "sham_donor", "ink_removed", "ink_sham")
    images = {name: [encode(crop, "png") for crop in crops()] for name in names}
    masks = [encode((rng.random((side, side)) < share).astype(np.uint8), "png") for share in (0, 0.01, 1)]
    colours = edits.restained(images, not raw) + edits.without_glass_and_ink(images)

    for edit, levels in ((colours, 0), (edits.filled_in(images["tile"], masks, 0, mpp, 3, seed), 1)):
        expected = np.concatenate([edit.copies_of(row) for row in range(3)])
        assert np.abs(edit.on_device(range(3), CPU).numpy().astype(int) - expected).max() <= levels
