"""A segmenter's accuracy over a set of images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor

import numpy as np

from histoaudit.core.parallel import map_ahead
from histoaudit.core.schema import Schema
from histoaudit.imaging.nuclei import Example, TypeNumbers
from histoaudit.segmentation.metrics import Comparison, compare
from histoaudit.segmentation.segmenters import Segmenter
from histoaudit.study.text import folded

MEASURES = ("dice", "aji", "detection_f1", "pq")


class Accuracy(Schema):
    true_nuclei: int
    found_nuclei: int
    dice: float
    aji: float
    detection_f1: float
    pq: float


class ImageAccuracy(Accuracy):
    image: str


class TypeAccuracy(Schema):
    """Over all images together. A match has an IoU above 0.5."""

    type: str
    true_nuclei: int
    found_nuclei: int
    f1: float  # of finding a nucleus and naming it
    f1_of_matched: float | None  # of naming it alone


class Evaluation(Accuracy):
    """The measures are means over the images."""

    images: list[ImageAccuracy]
    types: list[TypeAccuracy]  # none unless both sides are typed


def evaluate(
    segmenter: Segmenter, examples: Iterable[Example], true_types: Sequence[str], pool: Executor, ahead: int
) -> Evaluation:
    """`true_types` is read last, so it may grow as the examples are read."""

    def judge(example: Example) -> tuple[ImageAccuracy, Comparison, TypeNumbers, TypeNumbers]:
        truth = example.nuclei
        found = segmenter.segment(example.pixels, example.mpp).resized((len(example.pixels), example.pixels.shape[1]))
        compared = compare(truth, found)
        measures = {name: getattr(compared, name) for name in MEASURES}
        accuracy = ImageAccuracy(image=example.name, true_nuclei=len(truth), found_nuclei=len(found), **measures)
        return accuracy, compared, truth.type_of[1:], found.type_of[1:]

    images, comparisons, truths, founds = zip(*map_ahead(pool, judge, examples, ahead), strict=True)
    matched = np.concatenate([each.matched_types for each in comparisons])
    return Evaluation(
        true_nuclei=sum(map(len, truths)),
        found_nuclei=sum(map(len, founds)),
        **{name: float(np.mean([getattr(each, name) for each in images])) for name in MEASURES},
        images=list(images),
        types=_by_type(true_types, segmenter.types, np.concatenate(truths), np.concatenate(founds), matched),
    )


def _by_type(
    true_types: Sequence[str],
    found_types: Sequence[str],
    truths: TypeNumbers,
    founds: TypeNumbers,
    matched: TypeNumbers,
) -> list[TypeAccuracy]:
    """Types are matched by name. A match with an untyped true nucleus counts neither way."""
    if not true_types or not found_types:
        return []
    true_names, found_names = (np.array(["", *map(folded, types)]) for types in (true_types, found_types))
    pairs = Counter(zip(true_names[matched[:, 0]], found_names[matched[:, 1]], strict=True))
    rows = []
    for key, name in {folded(name): name for name in (*true_types, *found_types)}.items():
        true_count, found_count = int((true_names[truths] == key).sum()), int((found_names[founds] == key).sum())
        in_matches = sum(count * pair.count(key) for pair, count in pairs.items() if pair[0])
        if true_count or found_count:
            rows.append(
                TypeAccuracy(
                    type=name,
                    true_nuclei=true_count,
                    found_nuclei=found_count,
                    f1=2 * pairs[key, key] / max(1, true_count + found_count - pairs["", key]),
                    f1_of_matched=2 * pairs[key, key] / in_matches if in_matches else None,
                )
            )
    return rows
