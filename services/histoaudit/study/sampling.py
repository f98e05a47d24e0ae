"""The seeded sample of tiles that saliency, nuclei and masking run on."""

import hashlib

import numpy as np
import pandas as pd


def sample_rank(tiles: pd.DataFrame, seed: int) -> "pd.Series[int]":
    """Each tile's place, from 0, in a random order of its patient's tiles of the same label.

    The order comes from the tile's slide and position, so tasks that share tiles tend to sample the same ones.
    """
    slides, digests = pd.factorize(tiles["slide_sha256"])
    salts = np.array([_salt(digest, seed) for digest in digests], np.uint64)[slides]
    position = (tiles["x"].to_numpy(np.uint64) << np.uint64(32)) | tiles["y"].to_numpy(np.uint64)
    draws = pd.Series(pd.util.hash_array(salts ^ position), tiles.index)
    return draws.groupby([tiles["patient"], tiles["label"]]).rank(method="first").astype(int) - 1


def _salt(digest: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}:{digest}".encode()).digest()[:8])
