"""The edited copies of each stored tile, and how a network is run over them."""

import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from histoaudit.core.parallel import map_ahead
from histoaudit.core.progress import OnProgress
from histoaudit.core.results import GLASS_AND_INK_ARMS, PLAIN, STAIN_ARMS, masking_arms
from histoaudit.imaging.arrays import RGB, Floats
from histoaudit.imaging.batches import EncodedImages
from histoaudit.imaging.codec import decode
from histoaudit.imaging.colour_edits import with_flat_glass, with_stain_of
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.nuclei import of_type


@dataclass(frozen=True)
class Edit:
    names: tuple[str, ...]
    copies_of: Callable[[int], RGB]  # a tile's row; one copy for each name

    def __add__(self, other: "Edit") -> "Edit":
        return Edit(self.names + other.names, lambda row: np.concatenate([self.copies_of(row), other.copies_of(row)]))

    def results(
        self,
        network: Callable[[RGB], Floats],
        tiles: int,
        batches: Callable[[int, int], list[range]],
        threads: int,
        on_progress: OnProgress,
    ) -> Floats:
        """By tile, then by name. `batches` splits a number of tiles, of so many copies each."""

        def distinct_copies(rows: range) -> tuple[RGB, list[int]]:
            """Edits often change nothing, as on a tile without ink, so equal ones go through once."""
            edited = np.concatenate([self.copies_of(row) for row in rows])
            numbers: dict[bytes, int] = {}
            inverse = [numbers.setdefault(image.tobytes(), len(numbers)) for image in edited]
            return edited[np.unique(inverse, return_index=True)[1]], inverse

        groups, results = batches(tiles, len(self.names)), []
        with ThreadPoolExecutor(threads, "histoaudit-edit") as pool:
            for rows, (pixels, inverse) in zip(groups, map_ahead(pool, distinct_copies, groups, threads), strict=True):
                on_progress(rows.start, tiles)
                parts = [network(pixels[part.start : part.stop]) for part in batches(len(pixels), 1)]
                results.append(np.concatenate(parts)[inverse])
        return np.concatenate(results).reshape(tiles, len(self.names), *results[0].shape[1:])


def unedited(tiles: EncodedImages) -> Edit:
    return Edit((PLAIN,), lambda row: decode(tiles[row])[None])


def filled_in(
    tiles: EncodedImages, type_maps: EncodedImages, type_number: int, mpp: float, draws: int, seed: int
) -> Edit:
    def copies(row: int) -> RGB:
        encoded = tiles[row]
        # Seeded by the tile itself, so its controls do not depend on what else is in the list.
        rng = np.random.default_rng([seed, zlib.crc32(encoded)])
        return masked_and_controls(decode(encoded), of_type(decode(type_maps[row]), type_number), mpp, draws, rng)

    return Edit(masking_arms(draws), copies)


def restained(images: Mapping[str, EncodedImages], normalised: bool) -> Edit:
    def copies(row: int) -> RGB:
        tile, *donors = (decode(images[name][row]) for name in ("tile", "donor", "sham_donor"))
        return np.stack([with_stain_of(tile, donor, normalised) for donor in donors])

    return Edit(STAIN_ARMS, copies)


def without_glass_and_ink(images: Mapping[str, EncodedImages]) -> Edit:
    def copies(row: int) -> RGB:
        tile, *inkless = (decode(images[name][row]) for name in ("tile", "ink_removed", "ink_sham"))
        return np.stack([*with_flat_glass(tile), *inkless])

    return Edit(GLASS_AND_INK_ARMS, copies)
