from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import evaluate_segmenter
from histoaudit.imaging.nuclei import Example, Nuclei
from histoaudit.segmentation.evaluation import evaluate
from histoaudit.segmentation.metrics import compare
from tests.support.needs import shared


def random_boxes(rng, count):
    numbers = np.zeros((40, 40), np.int32)
    for number, (y, x, height, width) in enumerate(rng.integers((0, 0, 3, 3), (34, 34, 12, 12), (count, 4))):
        numbers[y : y + height, x : x + width] = 3 * number + 2
    return numbers


@given(st.integers(0, 10**6))
def test_the_measures_equal_their_definitions(seed):
    rng = np.random.default_rng(seed)
    truth = random_boxes(rng, 8)
    found = np.maximum(np.roll(truth, rng.integers(3), axis=1), 50 * random_boxes(rng, 2))
    trues, founds = ([each == number for number in np.unique(each)[1:]] for each in (truth, found))
    iou = np.array([[(a & b).sum() / (a | b).sum() for b in founds] for a in trues])
    partners = [founds[row.argmax()] if row.any() else np.zeros_like(truth, bool) for row in iou]
    unused = sum(each.sum() for each in founds if not any(each is partner for partner in partners))
    pairs = list(zip(trues, partners, strict=True))
    hits = iou[iou > 0.5]

    measured = compare(Nuclei.of(truth), Nuclei.of(found))

    assert measured.dice == pytest.approx(
        2 * ((truth > 0) & (found > 0)).sum() / ((truth > 0).sum() + (found > 0).sum())
    )
    assert measured.aji == pytest.approx(
        sum((a & b).sum() for a, b in pairs) / (sum((a | b).sum() for a, b in pairs) + unused)
    )
    misses = len(trues) + len(founds) - 2 * len(hits)
    assert measured.pq == pytest.approx(hits.sum() / (len(hits) + misses / 2))


def test_types_are_matched_by_name_not_by_number():
    numbers = np.repeat(np.arange(1, 6), 4)[None].repeat(4, axis=0)

    class Fixed:
        types = ("Stroma", "tumour")

        def segment(self, pixels, mpp):
            return Nuclei.of(numbers * (numbers < 5), np.array([0, 2, 2, 1, 1, 0], np.uint8)[numbers])

    truth = Nuclei.of(numbers, np.array([0, 1, 1, 1, 2, 2], np.uint8)[numbers])
    with ThreadPoolExecutor(1) as pool:
        result = evaluate(Fixed(), [Example("a", np.zeros((4, 20, 3)), 0.25, truth)], ["tumour", "stroma"], pool, 1)

    assert [(row.true_nuclei, row.found_nuclei, row.f1, row.f1_of_matched) for row in result.types] == [
        (3, 2, 0.8, 0.8),
        (2, 2, 0.5, pytest.approx(2 / 3)),
    ]


def test_the_default_segmenter_meets_its_targets_on_consep():
    result = evaluate_segmenter([shared("nuclei/consep/index.csv")])

    assert len(result.images) == 14
    assert result.dice >= 0.70
    assert result.pq >= 0.25
