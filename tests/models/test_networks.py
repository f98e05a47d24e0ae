import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import torchvision
from captum.attr import GuidedGradCam as CaptumGuidedGradCam
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

from histoaudit.attribution.guided_gradcam import GuidedGradCam, to_bytes, to_saliency
from histoaudit.core.errors import InputError
from histoaudit.imaging.codec import encode
from histoaudit.inference.scoring import Ensemble
from histoaudit.models.device import on_device
from histoaudit.models.networks import ARCHITECTURES, Scorer, as_input, new_network
from histoaudit.models.pretrained import imagenet_weights, weights_from_file
from histoaudit.training.fit import LabelledTiles, Schedule, balanced_batches, fit
from histoaudit.training.steps import Learner, flipped
from tests.support.cohorts import phantom_pixels
from tests.support.needs import shared

CPU = torch.device("cpu")
BUILDERS = {name: torchvision.models.get_model_builder(theirs) for name, theirs in ARCHITECTURES.items()}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(scope="module")
def tiles():
    return np.stack([np.array(Image.open(path))[:128, :128] for path in sorted(shared("breast/images").iterdir())[:4]])


def settled_network(architecture, tiles, seed=0):
    """Random weights, with batch-norm statistics that fit the tiles."""
    network = new_network(architecture, None, torch.Generator().manual_seed(seed)).train()
    for module in network.modules():
        module.momentum = 1.0
    with torch.no_grad():
        network(as_input(tiles, CPU))
    return network.eval()


@pytest.mark.parametrize("architecture", BUILDERS)
def test_scores_equal_plain_torchvisions(architecture, tiles):
    network = settled_network(architecture, tiles)
    plain = BUILDERS[architecture](num_classes=1).eval()
    plain.load_state_dict(network.state_dict())
    inputs = torch.stack([normalize(to_tensor(tile), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) for tile in tiles])

    ours = Ensemble([Scorer(network, CPU)], 128).score([encode(tile, "png") for tile in tiles])

    np.testing.assert_allclose(ours, plain(inputs)[:, 0].detach(), atol=5e-4)


def test_an_ensemble_gives_the_median(tiles):
    scorers = [Scorer(settled_network("shufflenet_v2", tiles, seed), CPU) for seed in range(3)]
    encoded = [encode(tile, "png") for tile in tiles]

    each = [Ensemble([scorer], 128).score(encoded) for scorer in scorers]

    np.testing.assert_array_equal(Ensemble(scorers, 128).score(encoded), np.sort(each, axis=0)[1])


@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize("architecture", BUILDERS)
def test_guided_gradcam_matches_captum_for_both_classes(architecture, tiles):
    if architecture == "shufflenet_v2":
        network = settled_network(architecture, tiles)
    else:
        backbone = safetensors.torch.load(imagenet_weights(architecture))
        network = new_network(architecture, backbone, torch.Generator().manual_seed(0)).eval()
    explainer, inputs = GuidedGradCam(Scorer(network, CPU)), as_input(tiles, CPU)
    layer = network.conv5 if architecture == "shufflenet_v2" else network.layer4
    for positive in (True, False):
        ours, _ = explainer(tiles, positive)

        expected = CaptumGuidedGradCam(network, layer).attribute(
            inputs.clone().requires_grad_(), 0, interpolate_mode="bilinear"
        )

        assert (ours - expected).norm() / expected.norm() < 2e-3
        for parameter in network.fc.parameters():
            parameter.data.neg_()  # now captum explains the other class


def test_explaining_leaves_the_network_and_its_gradients_as_they_were(tiles):
    scorer, inputs = Scorer(settled_network("resnet18", tiles), CPU), as_input(tiles[:1], CPU)

    def logit_and_gradient():
        with torch.enable_grad():
            logit = scorer(watched := inputs.clone().requires_grad_())
            return logit, torch.autograd.grad(logit.sum(), watched)[0]

    before = logit_and_gradient()
    GuidedGradCam(scorer)(tiles[:1])

    assert all(map(torch.equal, before, logit_and_gradient(), strict=True))


def test_the_predicted_class_is_explained_by_default(tiles):
    scorer, inputs = Scorer(settled_network("resnet18", tiles), CPU), as_input(tiles, CPU)
    scorer.network.head_bias -= scorer(inputs).mean()
    explainer = GuidedGradCam(scorer)

    maps, positive = explainer(tiles)

    assert positive.tolist() == (scorer(inputs) >= 0).tolist()
    assert 0 < positive.sum() < len(tiles)
    assert torch.equal(
        maps, torch.where(positive.view(-1, 1, 1, 1), explainer(tiles, True)[0], explainer(tiles, False)[0])
    )


def test_saliency_follows_the_papers_steps_and_a_flat_map_is_zero():
    signed = np.random.default_rng(0).standard_cauchy((3, 32, 32))
    strength = np.abs(signed).mean(axis=0)
    clamped = strength.clip(strength.mean() - 3 * strength.std(), strength.mean() + 3 * strength.std())

    saliency = to_saliency(torch.tensor(np.stack([signed, 0 * signed])))

    np.testing.assert_allclose(saliency[0], (clamped - clamped.min()) / np.ptp(clamped), atol=1e-9)
    assert not saliency[1].any()
    assert torch.equal(to_bytes(saliency) >= 128, saliency >= 0.5)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_local_weights_load_whole(tmp_path, suffix):
    source = BUILDERS["shufflenet_v2"]().state_dict()
    (torch.save if suffix == ".pth" else safetensors.torch.save_file)(source, tmp_path / "no suffix")

    backbone = safetensors.torch.load(weights_from_file("shufflenet_v2", tmp_path / "no suffix"))

    loaded = new_network("shufflenet_v2", backbone, torch.Generator()).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in source.items() if not name.startswith("fc."))
    assert loaded["fc.weight"].shape == (1, 1024)


def test_wrong_or_pickled_weights_are_refused(tmp_path):
    torch.save(BUILDERS["resnet18"]().state_dict(), tmp_path / "other.pth")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "pickled.pth")

    with pytest.raises(InputError, match="not a torchvision state dict of resnet34"):
        weights_from_file("resnet34", tmp_path / "other.pth")
    with pytest.raises(InputError, match="never run"):
        weights_from_file("resnet18", tmp_path / "pickled.pth")


def test_sampling_balances_the_classes_and_drops_only_a_spare_batch():
    labels, rng = np.arange(1000) < 50, np.random.default_rng(0)

    batches = balanced_batches(labels, Schedule(3, 64, 1e-4, 200), rng)

    assert batches.shape == (3 * 15, 64)
    assert labels[batches].mean() == pytest.approx(0.5, abs=0.03)
    assert balanced_batches(labels[45:55], Schedule(3, 64, 1e-4, 200), rng).shape == (3, 10)


def test_flips_are_the_four_mirror_images():
    tile = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)

    mirrored = flipped(torch.tensor(np.stack([tile] * 4)), np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)).numpy()

    assert [each.tobytes() for each in mirrored] == [tile[::v, ::h].tobytes() for v in (1, -1) for h in (1, -1)]


def test_a_step_in_mixed_precision_follows_the_full_gradient_and_keeps_float32_weights(tiles):
    def gradient(mixed):
        learner = Learner(new_network("resnet18", None, torch.Generator().manual_seed(0)), 1e-4, CPU)
        learner.mixed_precision = mixed
        learner.step(torch.tensor(tiles[:, :32, :32]), np.arange(4) < 2, np.zeros((4, 2), bool))
        return learner.network.fc.weight.grad

    full, mixed = gradient(False), gradient(True)

    assert mixed.dtype == torch.float32
    assert 0.95 < torch.cosine_similarity(full, mixed) < 1


def growth_patterns(seeds):
    images = [
        encode(phantom_pixels(seed, pattern)[64 + y : 112 + y, 64 + x : 112 + x].copy(), "jpeg")
        for seed in seeds
        for pattern in ("solid", "glandular")
        for y in (0, 64)
        for x in (0, 64, 128, 192)
    ]
    return LabelledTiles(images, np.arange(len(images)) // 8 % 2 == 1, 48)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_training_learns_keeps_its_best_step_and_repeats_from_the_seed(device):
    backbone = safetensors.torch.load(imagenet_weights("resnet18"))
    training, validation = growth_patterns(range(4)), growth_patterns([9])

    def train(seed):
        schedule = Schedule(4, 16, 1e-4, 5)
        return on_device(device, 2, lambda on: fit("resnet18", backbone, training, validation, schedule, seed, on))

    first, again, other = train(0), train(0), train(1)

    assert [each.step for each in first.validations] == [4, 5, 8, 10, 12, 15, 16]
    assert first.selected.loss == min(each.loss for each in first.validations) < 0.4
    kept = BUILDERS["resnet18"](num_classes=1)
    kept.load_state_dict(first.weights)
    logits = Ensemble([Scorer(kept, CPU)], 48).score(validation.images)
    loss = np.logaddexp(0, np.where(validation.labels, -logits, logits)).mean()
    assert loss == pytest.approx(first.selected.loss, abs=1e-3)
    assert all(torch.equal(value, again.weights[name]) for name, value in first.weights.items())
    assert other.validations != first.validations


@pytest.mark.parametrize("architecture", ["resnet34", "resnet50", "shufflenet_v2"])
def test_every_layer_of_every_network_is_trained(architecture):
    tiles = growth_patterns([0])
    start = new_network(architecture, None, torch.Generator().manual_seed(0))

    fitted = fit(architecture, None, tiles, tiles, Schedule(1, 16, 1e-4, 200), 0, CPU)

    assert not any(
        torch.equal(value, fitted.weights[name]) for name, value in start.named_parameters() if value.ndim > 1
    )


def test_a_statistic_that_is_not_a_number_stops_the_training():
    tiles, backbone = growth_patterns([0]), new_network("shufflenet_v2", None, torch.Generator()).state_dict()
    backbone["conv1.1.running_mean"][0] = torch.nan

    with pytest.raises(InputError, match="diverged"):
        fit("shufflenet_v2", backbone, tiles, tiles, Schedule(1, 16, 1e-4, 200), 0, CPU)


def test_a_region_in_one_pass_scores_as_the_picture_that_its_tiles_came_from():
    picture = phantom_pixels()[32:96, 32:128].copy()
    picture[32:, :32] = 255
    cells = [(1, 2), (0, 0), (0, 1), (1, 1), (0, 2)]
    tiles = [encode(picture[32 * row : 32 * row + 32, 32 * column : 32 * column + 32], "png") for row, column in cells]
    places = pd.DataFrame(
        [(7, row + 5, column + 9) for row, column in cells] + [(3, 0, 0)], columns=["region", "row", "column"]
    )
    ensemble = Ensemble([Scorer(new_network("resnet18", None, torch.Generator().manual_seed(0)), CPU)], 32)

    scores = ensemble.score_regions([*tiles, tiles[0]], places)

    whole, alone = (ensemble.score([each])[0] for each in (encode(picture, "png"), tiles[0]))
    assert scores == pytest.approx([whole] * 5 + [alone])
    assert whole != pytest.approx(alone)


def test_weights_are_fetched_where_a_mirror_asks_for_an_endless_timeout(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    huggingface_hub.close_session()  # only a new connection heeds it

    assert "conv1.weight" in safetensors.torch.load(imagenet_weights("resnet18"))
