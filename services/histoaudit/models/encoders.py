"""Builds a frozen timm or transformers encoder from its card. Only the installed libraries' code runs."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from histoaudit.core.encoder_card import EncoderCard
from histoaudit.core.errors import InputError
from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.models.networks import as_pixels

# With these a configuration could make the library read a file, or fetch weights or compute kernels.
FETCHING_KEYS = ("pretrained", "checkpoint", "cache_dir", "backbone", "implementation", "quantization", "auto_map")
HARMLESS_KEY = "_attn_implementation_autoset"  # a note that some versions of transformers saved


def skeleton(library: str, architecture: str, configuration: dict[str, Any]) -> nn.Module:
    """With random values, all of which the caller must replace."""
    if fetching := _fetching_keys(configuration):
        raise InputError(f"its configuration sets '{fetching[0]}', which could fetch files or code.", "remote_code")
    with torch.random.fork_rng(devices=[]):
        return (_timm_skeleton if library == "timm" else _transformers_skeleton)(architecture, configuration)


def _fetching_keys(value: Any) -> list[str]:
    if isinstance(value, list):
        return [key for each in value for key in _fetching_keys(each)]
    if not isinstance(value, dict):
        return []
    own = [key for key, each in value.items() if each and _fetches(str(key), each)]
    return own + _fetching_keys(list(value.values()))


def _fetches(key: str, value: Any) -> bool:
    if key == "model_type":  # a part of a transformer that timm builds, from a name that may be an address
        return str(value).startswith("timm")
    is_switch = key in ("pretrained", "checkpoint_path") or key.startswith("use_")  # which any number turns on
    is_size = not (is_switch or isinstance(value, bool | str | dict))
    return key != HARMLESS_KEY and not is_size and any(word in key for word in FETCHING_KEYS)


def _timm_skeleton(architecture: str, arguments: dict[str, Any]) -> nn.Module:
    import timm

    if ":" in architecture or not timm.is_model(architecture):
        raise InputError(f"timm {timm.__version__} has no architecture called '{architecture}'.", "unknown_encoder")
    layers = {name: _layer(value) for name, value in arguments.items() if name.endswith("_layer")}
    arguments = arguments | layers | {"num_classes": 0}
    return timm.create_model(architecture, **arguments)


def _layer(name: Any) -> type[nn.Module]:
    import timm

    layer = getattr(timm.layers, str(name), None) or getattr(nn, str(name), None)
    built = getattr(layer, "func", layer)  # some of timm's are partials
    if not (isinstance(built, type) and issubclass(built, nn.Module)):
        raise InputError(f"'{name}' is not a layer of timm.layers or torch.nn.", "invalid_value")
    return layer  # type: ignore[return-value]


def _transformers_skeleton(architecture: str, configuration: dict[str, Any]) -> nn.Module:
    import transformers

    network: nn.Module = transformers.AutoModel.from_config(
        transformers_configuration(architecture, configuration), trust_remote_code=False, dtype=torch.float32
    )
    return network


def transformers_configuration(architecture: str, configuration: dict[str, Any]) -> Any:
    import transformers

    if architecture not in transformers.CONFIG_MAPPING or architecture.startswith("timm"):
        raise InputError(
            f"transformers has no model of type '{architecture}', and a repository's own code is never run. Extract "
            "the features with its makers' tools, and name the files under 'features'.",
            "remote_code",
        )
    return transformers.CONFIG_MAPPING[architecture](**configuration)


class Encoder:
    def __init__(self, card: EncoderCard, weights: dict[str, Tensor], device: torch.device) -> None:
        network = skeleton(card.library, card.architecture, card.configuration)
        network.load_state_dict(weights, assign=True)
        self._network: Any = getattr(network, "vision_model", network)  # a CLIP has a tower for text too
        self._network.eval().requires_grad_(False).to(device)
        self.card, self.device = card, device
        self._mean, self._std = (
            255 * torch.tensor(each, device=device).view(3, 1, 1) for each in (card.mean, card.std)
        )

    @torch.inference_mode()
    def __call__(self, tiles: RGB | Tensor) -> Floats:
        """The whole tile is resized to the encoder's input. None of it is cropped."""
        pixels, side = as_pixels(tiles, self.device), self.card.input_px
        if pixels.shape[2:] != (side, side):
            pixels = nn.functional.interpolate(pixels, (side, side), mode="bicubic", antialias=True).clamp(0, 255)
        encode = self._by_timm if self.card.library == "timm" else self._by_transformers
        features = encode((pixels - self._mean) / self._std)
        if not features.isfinite().all():
            raise InputError("The encoder gives values that are not finite. Check its weights.", "not_a_number")
        return features.cpu().numpy()

    def _by_timm(self, inputs: Tensor) -> Tensor:
        if self.card.pooling == "own":
            return self._network(inputs)  # type: ignore[no-any-return]
        return self._pooled(self._network.forward_features(inputs), getattr(self._network, "num_prefix_tokens", 0))

    def _by_transformers(self, inputs: Tensor) -> Tensor:
        resizable = "interpolate_pos_encoding" in inspect.signature(self._network.forward).parameters
        output = self._network(pixel_values=inputs, **({"interpolate_pos_encoding": True} if resizable else {}))
        embeddings = getattr(self._network, "embeddings", None)
        has_class_token = any(hasattr(embeddings, name) for name in ("cls_token", "class_embedding"))
        if self.card.pooling == "own" and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)  # type: ignore[no-any-return]
        registers = getattr(self._network.config, "num_register_tokens", 0)
        return self._pooled(output.last_hidden_state, has_class_token + registers)

    def _pooled(self, tokens: Tensor, prefix_tokens: int) -> Tensor:
        pooling = self.card.pooling
        if tokens.ndim != 3 or not (prefix_tokens or pooling == "mean"):
            raise InputError(
                f"'pooling: {pooling}' does not fit this encoder's output. Choose another.", "invalid_value"
            )
        mean = tokens[:, prefix_tokens:].mean(dim=1)
        return (
            mean if pooling == "mean" else torch.cat([tokens[:, 0], mean], 1) if pooling == "cls_mean" else tokens[:, 0]
        )
