"""Models from elsewhere: their cards, their files and their saliency."""

import io
import pickle
import shutil
import zipfile

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import yaml
from captum.attr import FeatureAblation, GuidedGradCam
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from histoaudit.api.weights import stage_model
from histoaudit.attribution.any_network import GradCamAtLayer, Occlusion, explainer_for
from histoaudit.core.errors import InputError
from histoaudit.core.model_card import GivenCard, NetworkSource
from histoaudit.core.settings import Settings
from histoaudit.models.checkpoints import read_model
from histoaudit.models.device import on_device
from histoaudit.models.given import Network
from histoaudit.models.given_scorer import GivenScorer, probe_tiles
from histoaudit.models.onnx_graphs import in_one_piece
from histoaudit.study.loading import load_study
from histoaudit.study.study_file import read_study_file
from tests.support.given_models import CARD, FORMS, MEAN, SIZE_PX, STD, TISSUE, small_network, write_study
from tests.support.nuclei import needs_gpu

CPU = torch.device("cpu")
TILES = probe_tiles(SIZE_PX)
AS_FLOATS = torch.tensor(TILES / 255, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()


@pytest.fixture
def folder(handed_over, tmp_path):
    return shutil.copytree(handed_over, tmp_path / "lab", ignore=shutil.ignore_patterns("out*", "__pycache__"))


def stage(store, folder, entry, trust=True):
    study = load_study(write_study(folder, [{"name": "m", **entry}]))
    staged = stage_model(store, study, study.spec.models[0], Settings(device="cpu"))
    return read_model(store, staged.manifests["tissue"], [staged.code_sha256] * trust)


def scorer_of(network, batch_size=None, outputs=1, **fields):
    plain = {"size_px": SIZE_PX, "mpp": 1, "normalised": False, "mean": (0, 0, 0), "std": (1, 1, 1), "output": "logit"}
    card = GivenCard(source=NetworkSource(form="factory", outputs=outputs), **plain | fields)
    return GivenScorer(Network(network, batch_size), card, CPU)


class RunsWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@given(st.lists(st.floats(-8, 8), min_size=2, max_size=5), st.data())
def test_every_kind_of_output_gives_the_log_odds_of_the_positive_class(logits, data):
    row, chosen = torch.tensor([logits], dtype=torch.float64), data.draw(st.integers(0, len(logits) - 1))
    probability = row.softmax(1)[:, chosen]
    several = {"outputs": len(logits), "positive_output": chosen}
    scorers = [
        scorer_of(lambda _: row, **several),
        scorer_of(lambda _: row.softmax(1), output="probability", **several),
        scorer_of(lambda _: probability.logit()),
        scorer_of(lambda _: 1 - probability, output="probability", negated=True),
    ]

    for scorer in scorers:
        assert scorer.score(TILES[:1]).sigmoid().item() == pytest.approx(probability.item(), abs=1e-6)


def test_probabilities_of_exactly_0_and_1_stay_finite_and_in_order():
    probabilities = torch.tensor([0, 1e-30, 0.5, 1 - 2.0**-24, 1])

    scores = scorer_of(lambda _: probabilities, output="probability").score(TILES[[0] * 5])

    assert scores.isfinite().all()
    assert (scores.diff() > 0).all()


@pytest.mark.parametrize(
    ("network", "fields", "message"),
    [
        (lambda x: x.mean((2, 3)), {}, "name the class of each"),
        (lambda x: (x.mean((1, 2, 3)), x), {}, "gives tuple"),
        (lambda x: x.mean((1, 2, 3)).long(), {}, "gives torch.int64"),
        (lambda x: x.mean((1, 2, 3)) * 9, {"output": "probability"}, "outside 0 to 1"),
        (lambda x: (-x.mean((1, 2, 3))).log(), {}, "not a number"),
        (lambda x: x.mean((1, 2, 3)) - x.mean(), {}, "evaluation mode"),
        (lambda x: torch.rand(len(x)), {}, "evaluation mode"),
        (lambda x: nn.Linear(5, 1)(x), {}, "failed on 3 tiles of 56 px"),
    ],
)
def test_a_model_whose_output_is_unclear_is_refused(network, fields, message):
    with pytest.raises(InputError, match=message):
        scorer_of(network, **fields).probe()


@pytest.mark.parametrize(
    ("key", "build"),
    [
        ("timm", lambda: timm.create_model("resnet10t", num_classes=1)),
        ("torchvision", lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=1)),
    ],
)
def test_a_name_and_a_lightning_checkpoint_give_the_networks_own_scores(store, folder, key, build):
    network, name = build().eval(), {"timm": "resnet10t", "torchvision": "shufflenet_v2_x0_5"}[key]
    weights = {f"model.module.{each}": value for each, value in network.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": weights}, folder / "last.ckpt")

    scorer = stage(store, folder, {key: name, "weights": "last.ckpt", "output": "logit"}).scorer(CPU)

    torch.testing.assert_close(scorer.score(TILES), network(AS_FLOATS)[:, 0])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"factory": "my_model.py:untrained"}, "some weights are random"),
        ({"factory": "my_model.py:absent"}, "no function 'absent'"),
        ({"factory": "my_model.py"}, "FILE.py:FUNCTION"),
        ({"timm": "resnet10t"}, "needs 'weights'"),
        ({"timm": "resnet10t", "weights": "small.pth"}, "do not fit"),
        ({"timm": "hf-hub:someone/model", "weights": "small.pth"}, "timm has no architecture"),
        ({"file": "small.pth"}, "goes under 'weights'"),
        ({"file": "absent.onnx"}, "no such file"),
        ({"file": "small.onnx", "size_px": 64}, "check 'size_px'"),
        ({"file": "small.onnx", "classes": []}, "name the class of each"),
        ({"file": "small.onnx", "classes": ["normal", "cancer"]}, "none of its classes"),
        ({"file": "small.onnx", "classes": [], "positive": "cancer"}, "a high score means 'cancer'"),
        ({"file": "small.onnx", "classes": [], "positive": "benign", "aggregate": "max"}, "looks for 'benign'"),
        ({"torchvision": "googlenet", "weights": "small.pth"}, "transform_input"),
        ({"file": "small.onnx", "threshold": 2}, "between 0 and 1"),
        ({"file": "small.onnx", "tasks": ["other"]}, "which the study does not have"),
        ({"file": "small.onnx", "meen": 1}, "unknown key 'models.0.meen'; did you mean 'mean'"),
        ({"factory": "my_model.py:build", "layer": "stages"}, "did you mean 'stage'"),
        ({"factory": "my_model.py:build", "layer": "head"}, "gives no map of features"),
    ],
)
def test_a_wrong_card_names_the_study_and_the_cause(store, folder, entry, message):
    with pytest.raises(InputError, match=f"(?s)study.yaml.*{message}"):
        stage(store, folder, CARD | entry)


@pytest.mark.parametrize(
    "entry", [{"file": "bad.pt"}, {"file": "bad.onnx"}, {"file": "bad.pt2"}, {"timm": "resnet10t", "weights": "bad.pt"}]
)
def test_no_file_runs_pickled_code(store, folder, entry):
    payload = RunsWhenUnpickled(folder / "ran")
    torch.save(payload, folder / "bad.pt")
    (folder / "bad.onnx").write_bytes(pickle.dumps(payload))
    with zipfile.ZipFile(folder / "small.pt2") as good, zipfile.ZipFile(folder / "bad.pt2", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, (folder / "bad.pt").read_bytes() if "sample_inputs" in name else good.read(name))

    with pytest.raises(InputError):
        stage(store, folder, CARD | entry)

    assert not (folder / "ran").exists()
    torch.load(io.BytesIO((folder / "bad.pt").read_bytes()), weights_only=False).close()
    assert (folder / "ran").exists()


def test_no_tensor_of_an_onnx_graph_is_left_in_another_file(tmp_path):
    values = onnx.numpy_helper.from_array(np.ones(1, np.float32), "values")
    onnx.external_data_helper.set_external_data(values, "other.bin")
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(np.zeros(1, np.int64)), [1])
    graph = onnx.helper.make_graph([], "graph", [], [], sparse_initializer=[sparse])
    (path := tmp_path / "sparse.onnx").write_bytes(onnx.helper.make_model(graph).SerializeToString())
    (tmp_path / "other.bin").write_bytes(bytes(4))

    with pytest.raises(ValueError, match="another file"):
        in_one_piece(path)


@pytest.mark.parametrize("form", ["factory", "export", "torchscript"])
def test_a_service_runs_only_code_that_it_trusts(store, folder, form):
    model = stage(store, folder, CARD | FORMS[form], trust=False)

    with pytest.raises(InputError, match=f"HISTOAUDIT_TRUSTED_CODE={model.card.source.code_sha256}"):
        model.scorer(CPU)


@pytest.mark.parametrize("changed", ["small.pth", "layers.py", "my_model.py"])
def test_a_change_to_anything_that_a_factory_reads_makes_it_another_model(store, folder, changed):
    before = stage(store, folder, CARD | FORMS["factory"])
    if changed.endswith(".py"):
        (folder / changed).write_text((folder / changed).read_text() + "\nCHANGED = True\n")
    else:
        weights = torch.load(folder / changed)
        torch.save(weights | {"head.bias": weights["head.bias"] + 1}, folder / changed)

    assert stage(store, folder, CARD | FORMS["factory"]).identity != before.identity
    with pytest.raises(InputError, match="changed"):
        before.scorer(CPU)


def test_a_vendors_card_is_read_beside_its_files(store, folder):
    (folder / "vendor").mkdir()
    for name in folder.glob("small.onnx*"):
        name.rename(folder / "vendor" / name.name)
    (folder / "vendor/card.yaml").write_text(
        "file: small.onnx\noutput: logit\nclasses: [benign, tumour]\nthreshold: 0.9\ntrained_on: None"
    )

    card = stage(store, folder, {"card": "vendor/card.yaml", "threshold": 0.25}).card

    assert (card.positive_output, card.threshold_logit) == (1, pytest.approx(np.log(1 / 3)))


@pytest.mark.parametrize(
    "code",
    [
        {"factory": "my_model.py:build", "output": "logit"},
        {"file": "small.pt", "output": "logit"},
        {"file": "small.pt2", "output": "logit"},
        {"features": "h5", "head": {"factory": "my_model.py:build", "output": "logit"}},
        {"features": "h5", "head": {"file": "small.pt", "output": "logit"}},
    ],
)
def test_only_the_study_file_can_name_a_program(tmp_path, code):
    (tmp_path / "card.yaml").write_text(yaml.safe_dump(code))
    entry = {"name": "m", "card": "card.yaml"}

    with pytest.raises(InputError, match=r"card\.yaml: its '\w+' names a program"):
        read_study_file(write_study(tmp_path, [entry]))
    assert not read_study_file(write_study(tmp_path, [entry | code])).models[0].is_trained_here


def test_one_threshold_is_not_applied_to_two_classes(store, folder):
    tasks = {name: {"label": TISSUE["label"] | {"positive": name}} for name in CARD["classes"]}
    study = load_study(write_study(folder, [{"name": "m", **CARD, **FORMS["onnx"], "threshold": 0.2}], tasks=tasks))

    with pytest.raises(InputError, match="'threshold' can be of one class only"):
        stage_model(store, study, study.spec.models[0], Settings(device="cpu"))


@pytest.mark.filterwarnings("ignore:Setting backward hooks", "ignore:Input Tensor")
@pytest.mark.parametrize(("positive", "batch_size"), [(True, None), (False, None), (True, 1), (True, 2)])
def test_guided_grad_cam_at_a_layer_equals_captums(positive, batch_size):
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=1).eval()
    signed = nn.Sequential(network, nn.Linear(1, 1, bias=False))
    signed[1].weight.data.fill_(1 if positive else -1)
    expected = GuidedGradCam(signed, network.layer3).attribute(AS_FLOATS.clone(), 0, interpolate_mode="bilinear")

    maps, _ = GradCamAtLayer(scorer_of(network, batch_size, layer="layer3"))(TILES, positive)

    assert expected.norm() > 0
    assert (maps - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.filterwarnings("ignore:Setting backward hooks", "ignore:Input Tensor")
def test_functional_and_in_place_relus_are_guided_too_and_the_model_is_left_unchanged(handed_over):
    network = small_network(handed_over)
    before = {name: value.clone() for name, value in network.state_dict().items()}
    layers = [network.stem, network.norm, nn.ReLU(), network.stage, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    difference = nn.Linear(2, 2, bias=False)
    difference.weight.data = torch.tensor([[1.0, -1.0], [-1.0, 1.0]])

    saliency = GradCamAtLayer(scorer_of(network, outputs=2, positive_output=1, layer="stage", mean=MEAN, std=STD))
    maps = torch.stack([saliency(TILES, positive)[0] for positive in (False, True)])  # one class's may be all zero

    assert all(not each._forward_hooks and not each._backward_hooks for each in network.modules())
    assert all(each.grad is None for each in network.parameters())
    assert all(torch.equal(value, before[name]) for name, value in network.state_dict().items())
    oracle = GuidedGradCam(nn.Sequential(*layers, network.head, difference), network.stage)
    inputs = torchvision.transforms.functional.normalize(AS_FLOATS, MEAN, STD)
    expected = torch.stack([oracle.attribute(inputs.clone(), side, interpolate_mode="bilinear") for side in (0, 1)])
    assert (maps - expected).norm() < 1e-4 * expected.norm()


def test_occlusion_of_a_transformer_equals_captums_ablation():
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(SIZE_PX, 8, num_classes=1, embed_dim=16, depth=1, num_heads=2).eval()
    nn.init.normal_(network.head.weight)
    cells = torch.arange(49).view(1, 1, 7, 7).repeat_interleave(8, 2).repeat_interleave(8, 3)
    paint = AS_FLOATS.mean((2, 3), keepdim=True).expand_as(AS_FLOATS)
    falls = FeatureAblation(network).attribute(AS_FLOATS, paint, 0, feature_mask=cells)[:, :1, ::8, ::8]

    maps, _ = Occlusion(scorer_of(network, batch_size=4))(TILES, False)

    assert maps.max() > 1e-3
    torch.testing.assert_close(maps, nn.functional.interpolate((-falls).relu(), SIZE_PX, mode="bilinear"))


def test_occlusion_on_a_gpu_keeps_to_the_batch_that_its_memory_allows(monkeypatch):
    def network(inputs):
        sizes.add(len(inputs))
        return inputs.std((1, 2, 3))

    sizes = set()
    monkeypatch.setattr("histoaudit.attribution.any_network.is_accelerator", lambda _: True)

    Occlusion(scorer_of(network))(TILES[:2])

    assert sizes == {2}


@needs_gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_gives_the_cpus_scores_and_saliency(store, folder, form):
    model = stage(store, folder, CARD | FORMS[form] | ({"layer": "stage"} if form == "factory" else {}))

    def outputs(device):
        scorer = model.scorer(device)
        return scorer.score(TILES).detach().cpu(), explainer_for(scorer)(TILES)[0].cpu()

    torch.testing.assert_close(on_device("cuda", 2, outputs), on_device("cpu", 2, outputs), atol=1e-4, rtol=1e-3)
