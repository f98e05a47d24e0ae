"""Loads a network that was trained elsewhere, in any form, as a function from tensors to tensors."""

import io
import os
import textwrap
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from torch import Tensor, nn

from histoaudit.core.errors import InputError
from histoaudit.core.files import file_sha256
from histoaudit.core.model_card import FORMS_THAT_ARE_CODE, NetworkSource
from histoaudit.models.convolutions import with_quick_convolutions
from histoaudit.models.factories import built_sha256, run_factory
from histoaudit.models.frozen import FrozenNetwork
from histoaudit.models.networks import ARCHITECTURES, Weights

MAX_MESSAGE_CHARACTERS = 400
# Members of a torch.export archive that are unpickled or linked, whatever torch is told.
UNSAFE_MEMBERS = ("opaque_obj", "custom_obj", "aotinductor")
MAY_RESCALE_INPUT = ("googlenet", "inception_v3")  # they do if fine-tuned from ImageNet, and not if trained anew

Run = Callable[..., Any]


@dataclass(frozen=True)
class Network:
    run: Run  # an nn.Module, except for ONNX and some factories
    batch_size: int | None = None  # the only one that it takes
    built_sha256: str = ""


def load_network(source: NetworkSource, data: bytes, trusted_code: Collection[str], device: torch.device) -> Network:
    """`data` is the object that `source.data` names. Call this on the device's thread."""
    if source.form in FORMS_THAT_ARE_CODE and source.code_sha256 not in trusted_code:
        raise InputError(
            f"The model is code ({source.form}), which runs only from a local study or where it is trusted. If you "
            f"trust it, start this with HISTOAUDIT_TRUSTED_CODE={source.code_sha256}.",
            "untrusted_code",
        )
    with as_users_fault("could not be loaded"):
        if source.form == "onnx":
            from histoaudit.models.onnx_graphs import OnnxGraph

            return Network(graph := OnnxGraph(data, torch.get_num_threads()), graph.batch_size)
        if source.form == "export":
            return _exported(data, device)
        if source.form == "torchscript":
            return Network(_scripted(data, device))
        built, files = _from_factory(source) if source.form == "factory" else (_by_name(source), [])
        if data:
            _load_strictly(built, safetensors.torch.load(data))
        digest = built_sha256(built, files) if source.form == "factory" else ""
        return Network(built.eval().to(device) if isinstance(built, nn.Module) else built, None, digest)


def quicker_form(network: Network, source: NetworkSource, device: torch.device) -> Run | None:
    """One that should compute the same, with the same weights and in fp32. The caller checks that it does."""
    if not isinstance(module := network.run, nn.Module) or source.form in ("export", "torchscript"):
        return None
    if source.form == "torchvision" and source.name.lower() in ARCHITECTURES.values():
        return FrozenNetwork(module.state_dict(), device)
    return with_quick_convolutions(module)


@contextmanager
def as_users_fault(what: str) -> Iterator[None]:
    """A user's model can fail in any way at all."""
    try:
        yield
    except InputError, torch.OutOfMemoryError:
        raise
    except (Exception, SystemExit) as error:
        said = textwrap.shorten(
            str(error).rpartition("RuntimeError:")[2], MAX_MESSAGE_CHARACTERS
        )  # past a script's trace
        raise InputError(f"The model {what} ({type(error).__name__}: {said}).", "bad_model") from error


def _from_factory(source: NetworkSource) -> tuple[Any, list[Path]]:
    if file_sha256(Path(source.path)) != source.code_sha256:
        raise InputError(f"{source.path}: has changed since it was audited. Audit it again.", "model_changed")
    built, files = run_factory(Path(source.path), source.name)
    if not callable(built):
        raise InputError(f"{source.name}() must return the network, not a {type(built).__name__}.", "bad_model")
    return built, files


def _by_name(source: NetworkSource) -> nn.Module:
    if source.form == "torchvision":
        if source.name.lower() in MAY_RESCALE_INPUT:
            raise InputError(
                f"{source.name} may or may not rescale its input ('transform_input'), and its weights do not say. "
                "Build it in a factory, as it was trained.",
                "bad_model",
            )
        import torchvision

        network: nn.Module = torchvision.models.get_model(source.name, weights=None, num_classes=source.outputs)
        return network
    import timm

    if not timm.is_model(source.name):  # which also keeps it from fetching a hub's configuration
        raise InputError(
            f"timm has no architecture '{source.name}'. Name one that timm.list_models() gives.", "bad_model"
        )
    return timm.create_model(source.name, pretrained=False, num_classes=source.outputs)


def _load_strictly(network: nn.Module, weights: Weights) -> None:
    """Wrappers such as DataParallel put one prefix before every name. No tensor is ever left as it was built."""
    expected = {name: value.shape for name, value in network.state_dict().items()}
    counters = {name for name in expected if name.endswith("num_batches_tracked")}
    first = next(iter(weights), "").split(".")
    for prefix in ("".join(f"{part}." for part in first[:depth]) for depth in range(len(first))):
        renamed = {name.removeprefix(prefix): value for name, value in weights.items()}
        if renamed.keys() - counters == expected.keys() - counters:
            weights = renamed
            break
    absent = sorted((expected.keys() ^ weights.keys()) - counters)
    if wrong := absent or [name for name, value in weights.items() if value.shape != expected[name]]:
        remedy = "Name the architecture that they were trained with" if absent else "List every output under 'classes'"
        raise InputError(
            f"The weights do not fit the network ({len(wrong)} tensors, such as '{wrong[0]}'). {remedy}, or build "
            "the network in a factory.",
            "wrong_weights",
        )
    network.load_state_dict(weights, strict=False)


def _exported(data: bytes, device: torch.device) -> Network:
    from torch.export.passes import move_to_device_pass

    if any(part in name for name in zipfile.ZipFile(io.BytesIO(data)).namelist() for part in UNSAFE_MEMBERS):
        raise InputError(
            "The export holds pickled objects or compiled code, which are never run. Export plain tensors, or ONNX.",
            "wrong_weights",
        )
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), warnings.catch_warnings(action="ignore"):
        program = move_to_device_pass(torch.export.load(io.BytesIO(data)), device)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    batch: object = inputs[0].shape[0] if isinstance(inputs[0], Tensor) else None
    return Network(program.module(), batch if isinstance(batch, int) else None)


def _scripted(data: bytes, device: torch.device) -> nn.Module:
    is_zip = zipfile.is_zipfile(file := io.BytesIO(data))
    if not is_zip or not any(name.endswith("/constants.pkl") for name in zipfile.ZipFile(file).namelist()):
        raise InputError(
            "The file is not TorchScript, and its name ends in neither .onnx nor .pt2. A checkpoint goes under "
            "'weights', beside a factory or a timm or torchvision name; a pickled model is never run.",
            "wrong_weights",
        )
    # Private since torch 2.16, but many published pathology models exist in no other form.
    from torch.jit._serialization import load

    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        network: nn.Module = load(io.BytesIO(data), map_location=device)
    return network.eval()
