"""Finds an encoder's files, here or on the hub, and reads them. No tensor that it uses is ever left random."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor

from histoaudit.core.encoder_card import EncoderCard, EncoderOptions
from histoaudit.core.errors import InputError
from histoaudit.core.files import open_text
from histoaudit.models.encoders import Encoder, skeleton, transformers_configuration
from histoaudit.models.hub import hub_file
from histoaudit.models.pretrained import read_tensors

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
MAX_JSON_BYTES = 16 << 20
UNUSED_TRANSFORMERS_KEYS = ("model_type", "auto_map", "id2label", "label2id", "torch_dtype", "dtype")


@dataclass(frozen=True)
class EncoderFiles:
    configuration: dict[str, Any]
    preprocessing: dict[str, Any]
    weights: list[Path]


def find_encoder(source: Path | str, weights: Path | None) -> EncoderFiles:
    """A folder, a repository of the hub, or a timm name. `weights` stands in for the source's own."""
    if isinstance(source, str) and "/" not in source:
        if weights:
            return EncoderFiles({"architecture": source}, {}, [weights])
        source = f"timm/{source}"
    configuration = _json(_file(source, "config.json"))
    if not configuration.keys() & {"architecture", "model_type"}:
        raise InputError(
            "no config.json of timm or transformers was found. Name a folder that has one, OWNER/REPOSITORY on the "
            "Hugging Face hub, or a timm name with its tag, such as resnet18.a1_in1k. Check the network too.",
            "weights_unavailable",
        )
    preprocessing = {} if "architecture" in configuration else _json(_file(source, "preprocessor_config.json"))
    return EncoderFiles(configuration, preprocessing, [weights] if weights else _weight_files(source))


def _weight_files(source: Path | str) -> list[Path]:
    found = next(filter(None, (_file(source, name) for name in WEIGHT_FILES)), None)
    shards = sorted(set(_json(found).get("weight_map", {}).values())) if found and found.suffix == ".json" else None
    files = [found] if shards is None else [_file(source, Path(name).name) for name in shards]
    if not files or None in files:
        raise InputError(f"its weights ({' or '.join(WEIGHT_FILES)}) were not found.", "weights_unavailable")
    return list(filter(None, files))


def _file(source: Path | str, name: str) -> Path | None:
    if isinstance(source, Path):
        return source / name if (source / name).is_file() else None
    try:
        return hub_file(source, name)
    except EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client and its HTTP library have errors of their own
        raise InputError(
            f"it is no folder here, and could not be downloaded ({type(error).__name__}). Check the name; for a gated "
            "repository set HF_TOKEN; or download it elsewhere and name the folder.",
            "weights_unavailable",
        ) from error


def _json(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    with open_text(path, MAX_JSON_BYTES) as file:
        try:
            return dict(json.load(file))
        except ValueError, TypeError, RecursionError:
            raise InputError(f"{path}: is not a JSON object. Download it again.", "unreadable_file") from None


def read_encoder(files: EncoderFiles, options: EncoderOptions) -> tuple[EncoderCard, dict[str, Tensor], int]:
    """Its card, its weights, and how many features it gave a trial tile."""
    tensors = {name: value for path in files.weights for name, value in read_tensors(path, "state_dict").items()}
    try:
        read = _read_timm if "architecture" in files.configuration else _read_transformers
        fields, weights = read(files, options, tensors)
        fields |= options.model_dump(exclude={"arguments"}, exclude_defaults=True)
        if unstated := [name for name in ("input_px", "mean", "std") if fields[name] is None]:
            raise InputError(f"its files do not state its {' or '.join(unstated)}. Add that here.", "invalid_value")
        card = EncoderCard.model_validate(fields)
        weights = {
            name: (value.float() if value.is_floating_point() else value).clone() for name, value in weights.items()
        }
        trial = np.full((1, card.input_px, card.input_px, 3), 128, np.uint8)
        return card, weights, Encoder(card, weights, torch.device("cpu"))(trial).shape[1]
    except InputError:
        raise
    except Exception as error:  # either library, on a configuration that it cannot use
        raise InputError(
            f"it does not run as an image encoder ({type(error).__name__}: {str(error)[:300]}). Check 'input_px' and "
            "'arguments' against its makers' instructions.",
            "wrong_encoder",
        ) from error


def _read_timm(
    files: EncoderFiles, options: EncoderOptions, tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    stated, architecture = files.configuration, files.configuration["architecture"]
    arguments = stated.get("model_args", {}) | options.arguments
    if "global_pool" in stated:
        arguments = {"global_pool": stated["global_pool"]} | arguments
    network: Any = skeleton("timm", architecture, arguments)
    classifiers = tuple(f"{name}." for name in np.atleast_1d(network.pretrained_cfg.get("classifier") or "head"))
    expected = network.state_dict()
    tensors = {name: value for name, value in tensors.items() if name in expected or not name.startswith(classifiers)}
    tensors = {name: value for name, value in expected.items() if name.endswith("num_batches_tracked")} | tensors
    wrong = sorted(expected.keys() ^ tensors.keys())
    _require_fit(wrong or [name for name, value in tensors.items() if value.shape != expected[name].shape])
    # The architecture's default normalisation is that of some other weights, so only the files' own counts.
    inputs = stated.get("pretrained_cfg", {})
    size = inputs.get("input_size") or [None]
    fields = {"library": "timm", "architecture": architecture, "configuration": arguments, "pooling": "own"}
    return fields | {"input_px": size[-1], "mean": inputs.get("mean"), "std": inputs.get("std")}, tensors


def _read_transformers(
    files: EncoderFiles, options: EncoderOptions, tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    import transformers

    architecture, inputs = files.configuration["model_type"], files.preprocessing
    stated = {key: value for key, value in files.configuration.items() if key not in UNUSED_TRANSFORMERS_KEYS}
    stated |= options.arguments
    network: Any = skeleton("transformers", architecture, stated)
    if "auto_map" in files.configuration:
        raise InputError(
            "it comes with code of its own, which is never run. Extract the features with its makers' tools, and "
            "name the files under 'features'.",
            "remote_code",
        )
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what did not load is judged below
    # The library knows how its checkpoints' names have changed. It is given tensors, so it opens no file.
    network, loading = type(network).from_pretrained(
        None,
        config=transformers_configuration(architecture, stated),
        state_dict=tensors,
        dtype=torch.float32,
        output_loading_info=True,
    )
    unread = {name for name in loading["missing_keys"] if name.startswith("pooler.")}
    parts = tuple(f"{name}." for name, _ in network.named_children())
    left_over = {
        name
        for name in loading["unexpected_keys"]
        if name.removeprefix(f"{network.base_model_prefix}.").startswith(parts)
    }
    _require_fit(sorted(set(loading["missing_keys"]) - unread | left_over))
    weights = {
        name: torch.zeros_like(value) if name in unread else value for name, value in network.state_dict().items()
    }
    # A ViT's pooler is a further layer, which is often untrained.
    pooling = "cls" if unread or architecture == "vit" else "own"
    size = (inputs.get("do_center_crop") and inputs.get("crop_size")) or inputs.get("size")
    size = size.get("height", size.get("shortest_edge")) if isinstance(size, dict) else size
    normalises = inputs.get("do_normalize", True)
    mean, std = (inputs.get("image_mean"), inputs.get("image_std")) if normalises else ((0, 0, 0), (1, 1, 1))
    fields = {"library": "transformers", "architecture": architecture, "configuration": stated, "pooling": pooling}
    return fields | {"input_px": size, "mean": mean, "std": std}, weights


def _require_fit(wrong: list[str]) -> None:
    if wrong:
        raise InputError(
            f"its weights do not fit its architecture ({len(wrong)} tensors, such as '{wrong[0]}'). If its makers "
            "build it with arguments, list those under 'arguments'.",
            "wrong_weights",
        )
