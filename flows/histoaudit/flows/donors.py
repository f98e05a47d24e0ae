"""Chooses whose colours each tile is given in the stain check."""

import numpy as np
import pandas as pd

from histoaudit.core.packs import locator_columns


def with_donors(tiles: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Adds a `donor` whose class is independent of the tile's, and a `sham_donor` of the tile's own class.

    All of a patient's tiles of one class borrow from one other patient. With a donor for each tile, the patient's
    median would average the colours, and the sham would say more about the label than any real patient does.
    """
    rng = np.random.default_rng([seed, 2])
    # Ordered by content, so that patients' names decide nothing.
    groups = sorted(
        tiles.groupby(["patient", "label"]).indices.values(), key=lambda rows: tiles["tile_crc32"].iloc[rows[0]]
    )
    labels = tiles["label"].to_numpy()[[rows[0] for rows in groups]]
    negatives, positives = (rng.permutation(np.flatnonzero(labels == label)) for label in (False, True))
    donors = {name: np.empty(len(tiles), np.intp) for name in ("donor", "sham_donor")}
    for own, other in ((negatives, positives), (positives, negatives)):
        for place, group in enumerate(own):
            same_class = own[(place + 1) % len(own)]
            # Exactly half of each class borrows from each class, which chance alone would not ensure.
            either_class = same_class if place % 2 else other[place // 2 % len(other)]
            for name, giver in (("donor", either_class), ("sham_donor", same_class)):
                donors[name][groups[group]] = np.resize(groups[giver], len(groups[group]))
    located = tiles[locator_columns("tile")]
    borrowed = [
        located.iloc[rows].set_axis(tiles.index).set_axis(locator_columns(name), axis=1)
        for name, rows in donors.items()
    ]
    return pd.concat([tiles, *borrowed], axis=1)
