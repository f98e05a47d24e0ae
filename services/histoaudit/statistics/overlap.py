"""The paper's nuclei-gradient score by type, beside what it would be if the model ignored nuclei."""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from histoaudit.core.results import Baseline, BaselineKind, Interval, Overlap, SweepPoint
from histoaudit.imaging.arrays import RGB
from histoaudit.imaging.edits import displace
from histoaudit.imaging.filters import grey_levels, tissue_mask
from histoaudit.imaging.nuclei import TypeNumbers
from histoaudit.statistics.jackknife import Values, proportion_interval, ratio

LEVELS = 256
SALIENT_LEVEL = 128  # 0.5 on the stored scale
SWEEP_LEVELS = range(32, LEVELS, 32)
DISPLACEMENTS = 5

Levels = NDArray[np.uint8]


class ExplainedTile(NamedTuple):
    tile: RGB
    saliency: Levels
    random_saliency: Levels | None  # only a network trained here has one
    types: TypeNumbers


def overlap_by_type(
    patients: Iterable[str], tiles: Iterable[ExplainedTile], types: Sequence[str], seed: int
) -> tuple[list[Overlap], int]:
    """All nuclei first, then each type; and how many maps were flat, which have no score and are left out."""
    measured, flat_maps = [], 0
    for patient, tile in zip(patients, tiles, strict=True):
        if tile.saliency.max() < SALIENT_LEVEL:
            flat_maps += 1
        else:
            measured.append((patient, _measures(tile, len(types), seed)))
    if not measured:
        return [], flat_maps
    overlaps = []
    for number, name in enumerate(("", *types)):
        by_tile = pd.DataFrame([{key: values[number] for key, values in each.items()} for _, each in measured])
        overlaps.append(_summary(name, by_tile.groupby(np.array([patient for patient, _ in measured])).mean()))
    return overlaps, flat_maps


def _measures(tile: ExplainedTile, type_count: int, seed: int) -> dict[str, Values]:
    """Each measure for all nuclei, then for each type."""
    pixels, inside = _at_or_above(tile.saliency, tile.types, type_count)
    measures = {"area": inside[0] / pixels[0]}
    for level in SWEEP_LEVELS:
        measures[f"score_{level}"] = inside[level] / max(pixels[level], 1)
        measures[f"iou_{level}"] = inside[level] / np.maximum(pixels[level] + inside[0] - inside[level], 1)
    rng, tissue = np.random.default_rng([seed, zlib.crc32(tile.tile.tobytes())]), tissue_mask(tile.tile)
    salient, count = tile.saliency >= SALIENT_LEVEL, pixels[SALIENT_LEVEL]
    hit = np.concatenate([displace(tile.types, tissue, rng)[salient] for _ in range(DISPLACEMENTS)])
    measures["displaced"] = _by_type(np.bincount(hit, minlength=LEVELS), type_count) / len(hit)
    rivals = {"edges": _edges(tile.tile), "random_network": tile.random_saliency}
    for name, levels in ((name, levels) for name, levels in rivals.items() if levels is not None):
        # A rival map's strongest pixels, as many as are salient. Pixels that tie share the last places.
        ranked, within = _at_or_above(levels, tile.types, type_count)
        measures[name] = np.array([np.interp(count, ranked[::-1], each[::-1]) for each in within.T]) / count
    return measures


def _at_or_above(levels: Levels, types: TypeNumbers, type_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each level from 0 to 256, how many pixels reach it: in all, and in nuclei by type."""
    joint = np.bincount((levels.astype(np.intp) * LEVELS + types).ravel(), minlength=(LEVELS + 1) * LEVELS)
    counts = joint.reshape(-1, LEVELS)
    pixels, inside = (each[::-1].cumsum(axis=0)[::-1] for each in (counts.sum(axis=1), _by_type(counts, type_count)))
    return pixels, inside


def _by_type(counts: NDArray[np.intp], type_count: int) -> Values:
    """Puts all nuclei, typed or not, in the place of type 0."""
    totals = counts[..., : type_count + 1].astype(float)
    totals[..., 0] = counts[..., 1:].sum(axis=-1)
    return totals


def _edges(tile: RGB) -> Levels:
    strength = ndimage.generic_gradient_magnitude(grey_levels(tile).astype(np.float32), ndimage.sobel)
    return np.asarray(strength * ((LEVELS - 1) / max(strength.max(), 1)), np.uint8)


def _summary(name: str, by_patient: pd.DataFrame) -> Overlap:
    count = len(by_patient)

    def mean(column: str) -> Interval:
        return proportion_interval(ratio(by_patient[column].to_numpy(), np.ones(count), count), count)

    score = f"score_{SALIENT_LEVEL}"
    means = by_patient.mean()
    return Overlap(
        nucleus_type=name,
        score=mean(score),
        iou=mean(f"iou_{SALIENT_LEVEL}"),
        baselines=[
            Baseline(
                kind=kind,
                score=mean(kind),
                enrichment=_times(by_patient[score].to_numpy(), by_patient[kind].to_numpy()),
            )
            for kind in get_args(BaselineKind)
            if kind in by_patient
        ],
        sweep=[
            SweepPoint(threshold=level / LEVELS, score=means[f"score_{level}"], iou=means[f"iou_{level}"])
            for level in SWEEP_LEVELS
        ],
    )


def _times(scores: Values, baselines: Values) -> Interval | None:
    """The ratio of the two means, with bounds from the logarithm's scale."""
    if not baselines.any():
        return None
    times = ratio(scores, baselines, int(np.count_nonzero(scores + baselines)))
    if not times.value or not times.margin < 20 * times.value:
        return Interval(value=times.value)
    factor = math.exp(times.margin / times.value)
    return Interval(value=times.value, low=times.value / factor, high=times.value * factor)
