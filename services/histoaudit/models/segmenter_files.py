"""A segmenter as one safetensors file that holds its card, and HoVer-Net's checkpoints turned into one."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from histoaudit.core.errors import InputError
from histoaudit.core.nuclei import PANNUKE_NOTICE, PANNUKE_TYPES, PUBLISHED_HOVERNET, SegmenterCard
from histoaudit.core.schema import validate
from histoaudit.core.store import check_format, encode_json
from histoaudit.models.hovernet import STEM, TYPE_HEAD, HoverNet
from histoaudit.models.hub import hub_file
from histoaudit.models.light_net import LightNet
from histoaudit.models.networks import Weights
from histoaudit.models.pretrained import read_tensors

PUBLISHED_REPOSITORY = "TIACentre/TIAToolbox_pretrained_weights"
PUBLISHED_FILE = f"{PUBLISHED_HOVERNET}.pth"
PANNUKE_NAMES = (PUBLISHED_HOVERNET, PUBLISHED_FILE, "hovernet_fast_pannuke_type_tf2pytorch.tar")  # the authors' last
HOVERNET_MPP = 0.25
CARD_KEY = "histoaudit"
FIRST_DECODER_LAYER = "decoder.np.u3.conva.weight"


def save_segmenter(weights: Weights, card: SegmenterCard) -> bytes:
    tensors = {name: value.cpu().contiguous() for name, value in weights.items()}
    return safetensors.torch.save(tensors, {CARD_KEY: encode_json(card).decode()})


def card_of(data: bytes, source: str = "The segmenter") -> SegmenterCard | None:
    """None if the bytes are not one of these files. Safetensors begins with the length of its JSON header."""
    try:
        fields = dict(
            json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"][CARD_KEY])
        )
    except ValueError, KeyError, TypeError:
        return None
    check_format(fields.pop("format", None), source)
    return validate(SegmenterCard, fields, source)


def load_segmenter(data: bytes, source: str = "The segmenter") -> tuple[HoverNet | LightNet, SegmenterCard]:
    if (card := card_of(data, source)) is None:
        raise InputError(f"{source}: holds no segmenter's card. Make one with 'histoaudit nuclei train'.", "wrong_kind")
    network: HoverNet | LightNet
    if card.architecture == "light":
        network = LightNet(len(card.outputs))
    else:
        network = HoverNet("fast" if card.architecture == "hovernet_fast" else "original", len(card.outputs))
    try:
        network.load_state_dict(safetensors.torch.load(data))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{source}: its tensors are not those of {card.architecture} ({' '.join(str(error).split())[:200]}). "
            "Copy the file again, or check where it came from.",
            "wrong_weights",
        ) from None
    return network.eval(), card


def segmenter_from_file(path: Path, outputs: Sequence[str], name: str) -> bytes:
    """One of these files as it is, or a HoVer-Net checkpoint whose type numbers stand for `outputs`.

    Under a published `name`, they are PanNuke's by default. The path may be a link's target, with no such name.
    """
    data = path.read_bytes()
    if card_of(data, str(path)) is None:
        data = _from_checkpoint(path, outputs or PANNUKE_TYPES * (name.casefold() in PANNUKE_NAMES))
    elif outputs:
        raise InputError(f"{path}: names its own types. Remove the list of types.", "invalid_value")
    load_segmenter(data, str(path))
    return data


def published_checkpoint() -> Path:
    try:
        return hub_file(PUBLISHED_REPOSITORY, PUBLISHED_FILE)
    except Exception as error:  # each download library has errors of its own
        raise InputError(
            f"{PUBLISHED_FILE} could not be downloaded from {PUBLISHED_REPOSITORY} ({type(error).__name__}). "
            "Fetch it elsewhere and name the file as the model.",
            "weights_unavailable",
        ) from error


def _from_checkpoint(path: Path, outputs: Sequence[str]) -> bytes:
    # The authors' files hold the weights under "desc", some as they were saved from several GPUs.
    weights = {name.removeprefix("module."): value for name, value in read_tensors(path, "desc").items()}
    if STEM not in weights or FIRST_DECODER_LAYER not in weights:
        raise InputError(
            f"{path}: is neither a HoVer-Net checkpoint nor a file from 'histoaudit nuclei train'. Name one of those.",
            "wrong_weights",
        )
    type_count = len(weights[TYPE_HEAD]) - 1 if TYPE_HEAD in weights else 0
    if type_count != len(outputs):
        raise InputError(
            f"{path}: tells {type_count} nucleus types apart, and {len(outputs)} are named. The numbers mean "
            "different types in each checkpoint, so name types 1, 2, ... in order, or write 'pannuke': with "
            "--model-types or --teacher-types, or as 'types' under a study's 'nuclei'.",
            "unnamed_types",
        )
    for name in [name for name in weights if name.endswith("running_mean")]:  # absent if converted from TensorFlow
        weights.setdefault(name.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
    card = SegmenterCard(
        architecture="hovernet_fast" if weights[FIRST_DECODER_LAYER].shape[-1] == 3 else "hovernet_original",
        mpp=HOVERNET_MPP,
        outputs=tuple(outputs),
        notice=PANNUKE_NOTICE * (tuple(outputs) == PANNUKE_TYPES),
    )
    return save_segmenter(weights, card)
