"""The edited copies of each stored tile: made one by one on the CPU, or by the batch on a GPU."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from histoaudit.core.recipes import BACKGROUND_GREY
from histoaudit.core.results import GLASS_AND_INK_ARMS, PLAIN, STAIN_ARMS, masking_arms
from histoaudit.imaging import colour_edits
from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.imaging.codec import decode
from histoaudit.imaging.edits import candidate_shifts, fill_sizes, masked_and_controls
from histoaudit.imaging.nuclei import of_type
from histoaudit.inference import device_edits
from histoaudit.inference.copies import Edit, as_stored
from histoaudit.models.feeding import EncodedImages, Rows, decoded_on_host, uploaded


def unedited(tiles: EncodedImages) -> Edit:
    return as_stored(PLAIN, tiles, decode)


def filled_in(
    tiles: EncodedImages, type_maps: EncodedImages, type_number: int, mpp: float, draws: int, seed: int
) -> Edit:
    def read(row: int) -> tuple[RGB, Mask, np.random.Generator]:
        encoded = tiles[row]
        # Seeded by the tile itself, so its controls do not depend on what else is in the list.
        rng = np.random.default_rng([seed, zlib.crc32(encoded)])
        return decode(encoded), of_type(decode(type_maps[row]), type_number), rng

    def copies(row: int) -> RGB:
        tile, mask, rng = read(row)
        return masked_and_controls(tile, mask, mpp, draws, rng)

    def on_device(rows: Rows, device: torch.device) -> Tensor:
        pixels, masks, rngs = zip(*map(read, rows), strict=True)
        shifts = np.array([[candidate_shifts(masks[0].shape, rng) for _ in range(draws)] for rng in rngs])
        arrays = uploaded(pixels, device), uploaded(masks, device).bool(), torch.from_numpy(shifts).to(device)
        return device_edits.masked_and_controls(*arrays, BACKGROUND_GREY, *fill_sizes(mpp)).flatten(0, 1)

    return Edit(masking_arms(draws), copies, on_device)


def with_masks(tiles: EncodedImages, type_maps: Sequence[EncodedImages], type_number: int) -> Edit:
    """Each copy is the tile, with one of its masks as a fourth channel."""

    def copies(row: int) -> RGB:
        tile = decode(tiles[row])
        return np.stack([np.dstack([tile, of_type(decode(maps[row]), type_number)]) for maps in type_maps])

    return Edit(masking_arms(len(type_maps) - 1), copies)


def restained(images: Mapping[str, EncodedImages], normalised: bool) -> Edit:
    def pairs(row: int) -> list[tuple[RGB, RGB]]:
        tile, *donors = (decode(images[name][row]) for name in ("tile", "donor", "sham_donor"))
        return [(tile, donor) for donor in donors]

    def copies(row: int) -> RGB:
        return np.stack([colour_edits.with_stain_of(tile, donor, normalised) for tile, donor in pairs(row)])

    def on_device(rows: Rows, device: torch.device) -> Tensor:
        tiles, donors = zip(*(pair for row in rows for pair in pairs(row)), strict=True)
        if not normalised:
            tiles = tuple(map(colour_edits.with_stain_vectors_of, tiles, donors, strict=True))
        nearness = torch.from_numpy(colour_edits.NEARNESS).to(device)
        return device_edits.with_hue_of(uploaded(tiles, device), uploaded(donors, device), nearness)

    return Edit(STAIN_ARMS, copies, on_device)


def without_glass_and_ink(images: Mapping[str, EncodedImages]) -> Edit:
    variants = [images[name] for name in ("tile", "ink_removed", "ink_sham")]

    def copies(row: int) -> RGB:
        tile, *inkless = (decode(each[row]) for each in variants)
        return np.stack([*colour_edits.with_flat_glass(tile), *inkless])

    def on_device(rows: Rows, device: torch.device) -> Tensor:
        tiles, *inkless = (decoded_on_host(each, decode, device)(rows) for each in variants)
        flat = device_edits.with_flat_glass(tiles, BACKGROUND_GREY, colour_edits.NEUTRAL_GLASS)
        return torch.stack([*flat, *inkless], dim=1).flatten(0, 1)

    return Edit(GLASS_AND_INK_ARMS, copies, on_device)
