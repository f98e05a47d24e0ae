"""Derives patients' labels from mutation calls."""

import os
from collections.abc import Sequence

import pandas as pd

from histoaudit.study.driver_labels import DriverLabels, derive_labels
from histoaudit.study.tables import TableLike, as_source


def label_mutations(
    maf: TableLike | Sequence[TableLike], *, positive: str, negative: str, significant: TableLike | None = None
) -> DriverLabels:
    """Label each patient of one or more MAFs with the one of two genes that is mutated, by the paper's rules.

    `significant` is a table of `gene` and `variant`; with it, only those variants give a label.
    """
    mafs = [maf] if isinstance(maf, str | os.PathLike | pd.DataFrame) else maf
    listed = None if significant is None else as_source(significant)
    return derive_labels([as_source(each) for each in mafs], positive, negative, listed)
