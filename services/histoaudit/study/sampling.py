"""Seeded samples of tiles: for saliency, nuclei and masking, and to shorten training."""

import hashlib

import numpy as np
import pandas as pd


def sample_rank(tiles: pd.DataFrame, seed: int) -> pd.Series[int]:
    """Each tile's place, from 0, in a random order of its patient's tiles of the same label.

    The order comes from the tile's slide and position, so tasks that share tiles tend to sample the same ones.
    """
    return _draws(tiles, seed).groupby([tiles["patient"], tiles["label"]]).rank(method="first").astype(int) - 1


def at_most_per_slide(tiles: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """A slide's two labels take turns, so that the rarer one is not lost."""
    draws = _draws(tiles, seed)
    turn = draws.groupby([tiles["slide"], tiles["label"]]).rank(method="first")
    order = np.lexsort((draws, turn))
    return tiles.iloc[order].groupby("slide").head(count).sort_index()


def fold_seed(seed: int, fold: int) -> int:
    return int(np.random.SeedSequence([seed, fold]).generate_state(1)[0])


def _draws(tiles: pd.DataFrame, seed: int) -> pd.Series[int]:
    slides, digests = pd.factorize(tiles["slide_sha256"])
    salts = np.array([_salt(digest, seed) for digest in digests], np.uint64)[slides]
    position = (tiles["x"].to_numpy(np.uint64) << np.uint64(32)) | tiles["y"].to_numpy(np.uint64)
    return pd.Series(pd.util.hash_array(salts ^ position), tiles.index)


def _salt(digest: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}:{digest}".encode()).digest()[:8])
