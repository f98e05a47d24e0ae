"""Encoders against their own libraries, and the files that must be refused."""

import json
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from histoaudit.core.encoder_card import EncoderOptions
from histoaudit.core.errors import InputError
from histoaudit.models.encoder_files import find_encoder, read_encoder
from histoaudit.models.encoders import Encoder
from tests.support.bags import MEAN, STD, write_timm_encoder

TILES = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
INPUTS = torch.tensor((TILES / 255 - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def features_by(folder, weights=None, tiles=TILES, **options):
    card, tensors, width = read_encoder(find_encoder(folder, weights), EncoderOptions(**options))
    features = Encoder(card, tensors, torch.device("cpu"))(tiles)
    assert features.shape == (len(tiles), width)
    return torch.from_numpy(features)


def write_transformer(folder, class_name, **saving):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    network = kind(kind.config_class(**TINY, intermediate_size=32)).eval()
    network.save_pretrained(folder, **saving)
    inputs = {
        "size": {"shortest_edge": 40},
        "do_center_crop": True,
        "crop_size": 32,
        "image_mean": MEAN,
        "image_std": STD,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(inputs))
    return network


def reconfigure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, weights=None, **options):
    with pytest.raises(InputError) as caught:
        features_by(folder, weights, **options)
    return caught.value.reason


@torch.no_grad()
def test_a_timm_encoder_gives_what_timm_feeds_its_classifier(tmp_path):
    network = write_timm_encoder(tmp_path / "e")

    expected = network.forward_head(network.forward_features(INPUTS), pre_logits=True)

    torch.testing.assert_close(features_by(tmp_path / "e"), expected)


@torch.no_grad()
def test_arguments_build_a_network_that_its_configuration_leaves_unsaid(tmp_path):
    import timm

    arguments = {"img_size": 32, "reg_tokens": 2, "init_values": 0.1}
    network = write_timm_encoder(
        tmp_path / "e", "test_vit", mlp_layer=timm.layers.SwiGLUPacked, act_layer=torch.nn.SiLU, **arguments
    )
    tokens = network.forward_features(INPUTS)

    found = features_by(
        tmp_path / "e", pooling="cls_mean", arguments=arguments | {"mlp_layer": "SwiGLUPacked", "act_layer": "SiLU"}
    )

    torch.testing.assert_close(found, torch.cat([tokens[:, 0], tokens[:, 3:].mean(dim=1)], dim=1))
    assert refusal(tmp_path / "e") == "wrong_weights"


@torch.no_grad()
def test_a_transformer_in_shards_gives_its_own_pooled_output_at_any_size(tmp_path):
    network = write_transformer(tmp_path, "Dinov2Model", max_shard_size="10KB")
    reconfigure(tmp_path, _attn_implementation_autoset=True)  # as transformers 4.46 saved it

    assert (tmp_path / "model.safetensors.index.json").exists()
    torch.testing.assert_close(features_by(tmp_path), network(INPUTS).pooler_output)
    torch.testing.assert_close(
        features_by(tmp_path, tiles=TILES[:, :16, :16], input_px=16), network(INPUTS[..., :16, :16]).pooler_output
    )


@torch.no_grad()
def test_a_pooler_that_the_weights_lack_is_not_used(tmp_path):
    network = write_transformer(tmp_path, "ViTForImageClassification")

    torch.testing.assert_close(features_by(tmp_path), network.vit(INPUTS).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"num_hidden_layers": 3}, "wrong_weights"),
        ({"num_hidden_layers": 1, "out_features": ["stage1"], "out_indices": [1]}, "wrong_weights"),
        ({"hidden_size": 32}, "wrong_encoder"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "remote_code"),
        ({"model_type": "their_own"}, "remote_code"),
        ({"attn_implementation": "someone/kernel"}, "remote_code"),
        ({"pretrained": 1}, "remote_code"),
        ({"parts": [{"model_type": "timm_wrapper"}]}, "remote_code"),
    ],
)
def test_a_transformer_is_never_partly_random_and_runs_no_code_of_its_own(tmp_path, change, reason):
    write_transformer(tmp_path, "Dinov2Model")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    reconfigure(tmp_path, **change)

    assert refusal(tmp_path) == reason
    assert not (tmp_path / "ran").exists()


def test_timm_weights_must_be_whole_plain_tensors(tmp_path):
    class Pickled:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    weights = write_timm_encoder(folder := tmp_path / "e").state_dict()
    del weights["conv1.0.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    assert refusal(folder) == "wrong_weights"
    (folder / "model.safetensors").unlink()
    assert refusal(folder) == "weights_unavailable"
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Pickled(), 2))
    assert refusal(folder) == "wrong_weights"
    assert not (tmp_path / "ran").exists()


def test_the_normalisation_of_bare_weights_is_never_guessed(tmp_path):
    write_timm_encoder(tmp_path / "e")
    weights = tmp_path / "e" / "model.safetensors"

    assert refusal("test_resnet", weights) == "invalid_value"
    assert features_by("test_resnet", weights, input_px=32, mean=MEAN, std=STD).equal(features_by(tmp_path / "e"))
