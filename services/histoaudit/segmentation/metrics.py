"""How well found nuclei match true ones, as the HoVer-Net paper measures it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histoaudit.imaging.nuclei import Nuclei

MATCH_IOU = 0.5  # above it, a nucleus can match only one other


@dataclass(frozen=True)
class Comparison:
    dice: float
    aji: float
    detection_f1: float
    pq: float
    matched_types: NDArray[np.uint8]  # (matches, 2): the true type and the found one


def compare(truth: Nuclei, found: Nuclei) -> Comparison:
    """Both are on the same pixels. Finding nothing where there is nothing is perfect."""
    if not len(truth) or not len(found):
        score = float(len(truth) == len(found))
        return Comparison(score, score, score, score, np.empty((0, 2), np.uint8))
    true_areas, found_areas = (np.bincount(each.instances.ravel()) for each in (truth, found))
    true_areas[0] = found_areas[0] = 0
    both = (truth.instances > 0) & (found.instances > 0)
    codes = truth.instances[both].astype(np.int64) * len(found_areas) + found.instances[both]
    pairs, shared = np.unique(codes, return_counts=True)
    true_ones, found_ones = np.divmod(pairs, len(found_areas))
    unions = true_areas[true_ones] + found_areas[found_ones] - shared
    iou = shared / unions
    matched, mean_count = iou > MATCH_IOU, (len(truth) + len(found)) / 2
    # Aggregated Jaccard index (Kumar et al., 2017): each true nucleus with its best partner, and all the rest.
    best_first = np.argsort(-iou, kind="stable")
    best = best_first[np.unique(true_ones[best_first], return_index=True)[1]]
    unpaired = np.delete(true_areas, true_ones[best]).sum() + np.delete(found_areas, found_ones[best]).sum()
    return Comparison(
        dice=float(2 * shared.sum() / (true_areas.sum() + found_areas.sum())),
        aji=float(shared[best].sum() / (unions[best].sum() + unpaired)),
        detection_f1=float(matched.sum() / mean_count),
        pq=float(iou[matched].sum() / mean_count),
        matched_types=np.column_stack([truth.type_of[true_ones[matched]], found.type_of[found_ones[matched]]]),
    )
