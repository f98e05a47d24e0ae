import numpy as np
import pytest
import torch

from histoaudit.api.segmenters import describe, segmenter_weights
from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import PANNUKE_TYPES
from histoaudit.imaging.nuclei import Nuclei
from histoaudit.models import segmenter_files
from histoaudit.models.device import on_device
from histoaudit.models.hovernet import WINDOWS_PX, HoverNet
from histoaudit.models.networks import as_pixels
from histoaudit.segmentation.hover_maps import instances_from, offsets_of
from histoaudit.segmentation.metrics import compare
from histoaudit.segmentation.neural import NeuralSegmenter
from tests.support.nuclei import consep, discs, needs_gpu, tiatoolbox_hovernet, unsettle

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def oracle():
    return tiatoolbox_hovernet()


@pytest.fixture(scope="module")
def checkpoint(oracle):
    torch.manual_seed(0)
    return unsettle(oracle(num_types=6, mode="fast")).state_dict()


@pytest.mark.parametrize(("mode", "type_count"), [("fast", 5), ("original", 0)])
def test_maps_equal_tiatoolboxs_from_its_state_dict(oracle, mode, type_count):
    torch.manual_seed(0)
    theirs, ours = (
        unsettle(oracle(num_types=type_count + 1 if type_count else None, mode=mode)),
        HoverNet(mode, type_count),
    )
    window, kept = WINDOWS_PX[mode]
    pixels = as_pixels(consep("train_1", window).pixels[None], CPU)

    ours.eval().load_state_dict(theirs.state_dict(), strict=True)

    with torch.no_grad():
        maps, expected = ours(pixels), theirs(pixels.contiguous())
    assert list(maps) == list(expected)
    for name, values in expected.items():
        assert values.shape[2:] == (kept, kept)
        assert values.std(dim=(2, 3)).min() > 1e-2  # far above the tolerance, so that equality means something
        np.testing.assert_allclose(maps[name], values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "noise"), [("train_1", 0), ("train_13", 0), ("train_18", 0), ("train_9", 0.1)])
def test_instances_agree_with_tiatoolboxs_on_maps_from_the_truth(oracle, name, noise):
    truth = consep(name, 600).nuclei
    offsets = offsets_of(truth.instances) + np.random.default_rng(0).normal(0, noise, (2, 600, 600)).astype(np.float32)

    found = Nuclei.of(instances_from(truth.instances > 0, offsets))

    expected = oracle._proc_np_hv((truth.instances > 0)[..., None].astype(np.float32), np.dstack(offsets))
    agreement = compare(Nuclei.of(expected), found)
    assert agreement.detection_f1 == 1
    assert agreement.pq > 0.999
    assert compare(truth, found).pq > 0.8


class Echo(HoverNet):
    """Draws its maps from the colours of the window's middle, so that a misplaced window shows."""

    def __init__(self, mode):
        torch.nn.Module.__init__(self)
        self.mode = mode

    def forward(self, pixels):
        window, kept = WINDOWS_PX[self.mode]
        assert pixels.shape[2:] == (window, window)
        middle = pixels.narrow(2, (window - kept) // 2, kept).narrow(3, (window - kept) // 2, kept)
        nuclear, dead = middle[:, :1] - 127, middle[:, 1:2] - 127
        kinds = torch.cat([0 * dead, -dead, 0 * dead, 0 * dead, dead, 0 * dead], dim=1)
        return {
            "tp": kinds,
            "np": torch.cat([0 * nuclear, nuclear], dim=1),
            "hv": 0 * middle[:, :2] + self.ramp(middle),
        }

    @staticmethod
    def ramp(middle):
        return (middle[:, 2:] / 127 - 1) * torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)


@pytest.mark.parametrize("mode", ["fast", "original"])
def test_tiles_are_resampled_and_mapped_back_and_dead_is_inflammatory(mode):
    boxes = np.zeros((150, 230), np.int32)
    boxes[70:94, 70:94], boxes[120:140, 150:174] = 1, 2  # across the windows' seams
    pixels = np.dstack([255 * (boxes > 0), 255 * (boxes == 2), 127 + 127 * offsets_of(boxes)[0]]).astype(np.uint8)
    segmenter = NeuralSegmenter(Echo(mode), 0.25, PANNUKE_TYPES, "cpu", 1)

    with pytest.MonkeyPatch.context() as patch:  # the echo has no vertical offsets to split by
        patch.setattr("histoaudit.segmentation.hover_maps.EDGE_STRENGTH", 2)
        found = segmenter.segment(pixels, 0.5)

    assert found.instances.shape == (300, 460)
    assert compare(Nuclei.of(boxes), found.resized((150, 230))).pq > 0.98
    assert [segmenter.types[number - 1] for number in found.type_of[1:]] == ["neoplastic", "inflammatory"]


def test_the_authors_checkpoint_loads_and_its_terms_are_stated(tmp_path, checkpoint, caplog):
    theirs = {f"module.{name}": value for name, value in checkpoint.items() if "num_batches" not in name}
    torch.save({"desc": theirs}, path := tmp_path / "hovernet_fast_pannuke_type_tf2pytorch.tar")

    weights = segmenter_weights(str(path), ())

    network, card = segmenter_files.load_segmenter(weights)
    assert all(torch.equal(value, checkpoint[name]) for name, value in network.state_dict().items())
    assert card.architecture == "hovernet_fast"
    assert describe(weights).types == ("neoplastic", "inflammatory", "connective", "non-neoplastic epithelial")
    assert "non-commercial" in caplog.text


def test_tiatoolboxs_checkpoint_comes_from_the_hub_only_by_name(tmp_path, checkpoint, monkeypatch):
    torch.save(checkpoint, tmp_path / "blob")
    asked = []
    monkeypatch.setattr(segmenter_files, "hub_file", lambda *names: asked.append(names) or tmp_path / "blob")

    assert segmenter_weights(None, ()) is None
    assert "non-commercial" in describe(segmenter_weights("hovernet_fast-pannuke", ())).notice
    assert asked == [("TIACentre/TIAToolbox_pretrained_weights", "hovernet_fast-pannuke.pth")]


def test_an_unknown_checkpoints_types_must_be_named(tmp_path, checkpoint):
    torch.save(checkpoint, path := tmp_path / "fine_tuned.pth")

    for names in ((), ("a", "b")):
        with pytest.raises(InputError, match="tells 5 nucleus types apart"):
            segmenter_weights(str(path), names)
    assert describe(segmenter_weights(str(path), tuple("abcde"))).types == tuple("abcde")


def test_code_in_a_checkpoint_never_runs_and_a_missing_tensor_is_an_error(tmp_path, checkpoint):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"desc": Payload()}, tmp_path / "pickled.tar")
    torch.save({name: value for name, value in checkpoint.items() if name != "conv_bot.weight"}, tmp_path / "part.pth")

    with pytest.raises(InputError, match="never run"):
        segmenter_weights(str(tmp_path / "pickled.tar"), PANNUKE_TYPES)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match=r"conv_bot\.weight"):
        segmenter_weights(str(tmp_path / "part.pth"), PANNUKE_TYPES)


@needs_gpu
def test_a_gpu_gives_the_cpus_maps():
    network, pixels = unsettle(HoverNet("fast", 5)).requires_grad_(False), discs(0, 256).pixels[None]

    on_cpu, on_gpu = (on_device(name, 2, lambda on: network.to(on)(as_pixels(pixels, on))) for name in ("cpu", "cuda"))

    for name, values in on_cpu.items():
        np.testing.assert_allclose(on_gpu[name].cpu(), values, atol=1e-3)
