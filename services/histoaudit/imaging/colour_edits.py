"""Edits that change a tile's colours and leave its structure."""

import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging import macenko
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.filters import grey_levels, tissue_mask

NEUTRAL_GLASS = (macenko.WHITE,) * 3
GREY_SMOOTHING_LEVELS = 12
NEARNESS = np.exp(-0.5 * ((np.arange(256)[:, None] - np.arange(256)) / GREY_SMOOTHING_LEVELS) ** 2) + 1e-9


def with_stain_of(tile: RGB, donor: RGB, normalised: bool) -> RGB:
    """The tile in the donor's colours: its dark, middle and pale pixels take the hue of the donor's.

    A raw tile first takes the donor's stain vectors and strength, which normalised tiles share already.
    """
    if not normalised:
        tile = with_stain_vectors_of(tile, donor)
    shift = (_hue_by_grey(donor) - _hue_by_grey(tile)).round().astype(np.int16)
    return np.asarray((tile + shift[grey_levels(tile)]).clip(0, 255), np.uint8)


def with_stain_vectors_of(tile: RGB, donor: RGB) -> RGB:
    try:
        return macenko.normalise(tile, macenko.fit(donor))
    except macenko.StainFitError:  # the change of hue needs no fit
        return tile


def with_flat_glass(tile: RGB) -> tuple[RGB, RGB]:
    """The glass painted a neutral colour, and the sham: painted its own mean colour."""
    glass = ~tissue_mask(tile)
    neutral, sham = tile.copy(), tile.copy()
    if glass.any():
        neutral[glass], sham[glass] = NEUTRAL_GLASS, tile[glass].mean(axis=0).round()
    return neutral, sham


def _hue_by_grey(tile: RGB) -> NDArray[np.float64]:
    """For each grey level, how far red, green and blue lie from it in pixels of about that level: (256, 3)."""
    grey = grey_levels(tile).ravel()
    counts = np.bincount(grey, minlength=256)
    totals = np.column_stack([np.bincount(grey, channel, 256) for channel in tile.reshape(-1, 3).T])
    return np.asarray(NEARNESS @ (totals - (counts * np.arange(256))[:, None]) / (NEARNESS @ counts)[:, None])
