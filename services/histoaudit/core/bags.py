"""Stored features, and bag lists: how one stage tells another which of them are scored together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

from histoaudit.core.errors import InputError
from histoaudit.core.results import PLAIN
from histoaudit.core.store import Store
from histoaudit.core.tables import get_table, put_table

FEATURE_COLUMNS = ["features_object", "features_row"]

Features = NDArray[np.float32]  # (tiles, width)


def put_features(store: Store, variants: Mapping[str, NDArray[np.floating]], slide: str | None) -> str:
    tensors = {name: np.ascontiguousarray(features) for name, features in variants.items()}
    return store.put(safetensors.numpy.save(tensors), "safetensors", slide)


def put_bag_list(store: Store, tiles: pd.DataFrame, extra: Sequence[str] = ()) -> str:
    """Bags are numbered afresh, so that the list does not depend on what else the task holds."""
    table = tiles[[*FEATURE_COLUMNS, *extra]].assign(bag=pd.factorize(tiles["bag"])[0])
    return put_table(store, table, "bag_list", store.common_slide(table["features_object"].unique()))


@dataclass(frozen=True)
class SlideBags:
    """One slide's part of a bag list, bag after bag."""

    rows: NDArray[np.intp]  # of the list
    features: Features
    sizes: NDArray[np.intp]

    @property
    def starts(self) -> NDArray[np.intp]:
        return np.cumsum(self.sizes) - self.sizes


@dataclass(frozen=True)
class BagList:
    store: Store
    table: pd.DataFrame

    @classmethod
    def read(cls, store: Store, key: str, needs: Sequence[str] = ()) -> BagList:
        table = get_table(store, key, "bag_list")
        if missing := [column for column in needs if column not in table.columns]:
            raise InputError(f"{key}: the bag list has no column {', '.join(missing)}.", "wrong_kind")
        if table.empty:
            raise InputError(f"{key}: the bag list is empty.", "no_tiles")
        return cls(store, table)

    def by_slide(self, variant: str = PLAIN) -> Iterator[SlideBags]:
        """One slide's features are in memory at a time."""
        for key, part in self.table.groupby("features_object", sort=False):
            stored = safetensors.numpy.load(self.store.get(str(key)))
            if variant not in stored:
                raise InputError(f"{key}: has no features called '{variant}'.", "wrong_kind")
            part = part.sort_values("bag", kind="stable")
            features = stored[variant][part["features_row"].to_numpy()].astype(np.float32)
            yield SlideBags(part.index.to_numpy(), features, np.unique(part["bag"], return_counts=True)[1])

    def means(self) -> tuple[pd.DataFrame, NDArray[np.float64]]:
        """Each bag's first row of the list, and its mean features."""
        firsts, means = [], []
        for slide in self.by_slide():
            firsts.append(slide.rows[slide.starts])
            means.append(np.add.reduceat(slide.features, slide.starts, dtype=float) / slide.sizes[:, None])
        return self.table.loc[np.concatenate(firsts)].reset_index(drop=True), np.concatenate(means)
