"""Finds the segmenter that a user names."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.files import MAX_WEIGHTS_BYTES, require_file
from histoaudit.core.nuclei import PUBLISHED_HOVERNET, WATERSHED, FeatureSource
from histoaudit.study.cohort import locate

NETWORK_NAMES = {
    "light": "a light network",
    "hovernet_fast": "HoVer-Net in fast mode",
    "hovernet_original": "HoVer-Net in original mode",
}


def segmenter_weights(model: str | None, types: Sequence[str], named_in: Path | None = None) -> bytes | None:
    """A segmenter's file with its card, or None for the watershed. `types` are for a HoVer-Net checkpoint."""
    if model is None or model.casefold() == WATERSHED:
        if types:
            raise InputError("The watershed's nuclei are untyped. Remove the types, or name a model.", "untyped_nuclei")
        return None
    named_in = named_in or Path("the command line")  # stands for a file in the working folder
    if model.casefold() != PUBLISHED_HOVERNET and not (path := locate(model, named_in)).is_file():
        raise InputError(
            f"{path}: no such file. A model is '{WATERSHED}', '{PUBLISHED_HOVERNET}', a HoVer-Net checkpoint, or "
            "a file from 'histoaudit nuclei train'.",
            "missing_file",
        )
    from histoaudit.models.segmenter_files import published_checkpoint, segmenter_from_file

    if model.casefold() == PUBLISHED_HOVERNET:
        path = published_checkpoint()
    require_file(path, MAX_WEIGHTS_BYTES)
    return segmenter_from_file(path, types, Path(model).name)


def describe(weights: bytes | None) -> FeatureSource:
    """Also tells the user of its terms of use."""
    if weights is None:
        return FeatureSource()
    from histoaudit.models.segmenter_files import card_of

    card = card_of(weights)
    assert card is not None
    if card.notice:
        logging.getLogger("histoaudit").warning(card.notice)
    digest = hashlib.sha256(weights).hexdigest()[:12]
    origin = f"{NETWORK_NAMES[card.architecture]} at {card.mpp:g} um per pixel (SHA-256 {digest})"
    return FeatureSource(origin=origin, notice=card.notice, types=card.types)
