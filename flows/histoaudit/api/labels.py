"""Derives patients' labels from mutation calls."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from histoaudit.api.batches import PathLike
from histoaudit.study.driver_labels import DriverLabels, derive_labels
from histoaudit.study.tables import Source

TableLike = PathLike | pd.DataFrame


def label_mutations(
    maf: TableLike | Sequence[TableLike], *, positive: str, negative: str, significant: TableLike | None = None
) -> DriverLabels:
    """Label each patient of one or more MAFs with the one of two genes that is mutated, by the paper's rules.

    `significant` is a table of `gene` and `variant`; with it, only those variants give a label.
    """
    mafs = [maf] if isinstance(maf, str | os.PathLike | pd.DataFrame) else maf
    listed = None if significant is None else _source(significant)
    return derive_labels([_source(each) for each in mafs], positive, negative, listed)


def _source(table: TableLike) -> Source:
    return table if isinstance(table, pd.DataFrame) else Path(table)
