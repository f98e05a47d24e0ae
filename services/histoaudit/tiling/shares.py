"""Divides a grid into shares of about equal work, one for a thread at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from histoaudit.imaging.arrays import Mask
from histoaudit.tiling.grid import Grid, runs

BLOCK_SIDE_PX = 3072  # a block at a time, so that what neighbours share is still decoded
SHARE_PIXELS = 2_000_000
GLASS_TILE_PIXELS = 1000  # a tile that is skipped costs as much as reading these


@dataclass(frozen=True)
class Run:
    """Neighbours in one row, which are read together or skipped together."""

    row: int
    columns: list[int]
    is_glass: bool


def shares(grid: Grid, glass: Mask | None) -> Iterator[list[Run]]:
    share, pixels = list[Run](), 0
    for run in _runs(grid, np.zeros((grid.rows, grid.columns), bool) if glass is None else glass):
        share.append(run)
        pixels += len(run.columns) * (GLASS_TILE_PIXELS if run.is_glass else grid.side_level_px**2)
        if pixels >= SHARE_PIXELS:
            yield share
            share, pixels = [], 0
    if share:
        yield share


def _runs(grid: Grid, glass: Mask) -> Iterator[Run]:
    step = max(1, BLOCK_SIDE_PX // grid.side_level_px)
    for rows, columns in itertools.product(runs(grid.rows, step), runs(grid.columns, step)):
        for row in rows:
            for is_glass, group in itertools.groupby(columns, glass[row].item):
                yield Run(row, list(group), is_glass)
