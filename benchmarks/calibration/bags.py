"""Error rates of the feature check on simulated bags, and coverage of the embedding indicators."""

import argparse
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.calibration.publish import Target, publish, table
from benchmarks.calibration.scenarios import CLAIM, LINK, skill_outcome
from histoaudit.core.results import ATTRIBUTE_COLUMN, COMPARABLE_COLUMN, REMOVED_COLUMN, EmbeddingRisk, masking_arms
from histoaudit.inference.removal import is_comparable, kept_tiles
from histoaudit.statistics.challenges import Context
from histoaudit.statistics.embeddings import embedding_risk
from histoaudit.statistics.feature import feature_of
from histoaudit.statistics.units import Cohort

SIZES = (60, 180, 400)
BAG_TILES = (8, 64)
DRAWS = 5
WIDTH = 32


@dataclass(frozen=True)
class Bags:
    """A head that averages tile logits under softmax attention. Patients and tiles each add unit Gaussian noise."""

    in_feature: float = 0  # how far the label moves the logit of a tile that holds the feature
    elsewhere: float = 0  # and of any other tile
    feature_offset: float = 0  # what holding the feature adds, whatever the label
    attention: float = 0  # and what it adds to the attention logit
    feature_shares: tuple[float, float] = (0.3, 0.3)  # of a negative bag, and of a positive one
    reads_size: float = 0  # weight of the bag's log size, where positive bags are twice as large
    noise_elsewhere: float = 0  # a further noise that a patient's other tiles share
    examined: tuple[float, float] = (1, 1)  # the share of each class's bags in which the feature was looked for
    marked_in_negatives: bool = True

    def edits(self, patients: int, rng: Generator) -> pd.DataFrame:
        """A row for each patient, as an audit gathers them."""
        label = rng.random(patients) < 0.5
        of_class, positive = label.astype(int), label[:, None]
        sizes = rng.integers(*BAG_TILES, patients) * (1 + label * bool(self.reads_size))
        shape = (patients, sizes.max())
        shares = np.take(self.feature_shares, of_class) * rng.uniform(0.3, 1.7, patients)
        holds = rng.random(shape) < shares[:, None]
        shared, of_others = rng.standard_normal((2, patients, 1))
        in_feature = positive * self.in_feature + self.feature_offset
        logits = np.where(holds, in_feature, positive * self.elsewhere + self.noise_elsewhere * of_others)
        logits += shared + rng.standard_normal(shape)
        weights = np.exp(self.attention * holds + 0.5 * rng.standard_normal(shape))
        examined = rng.random(patients) < np.take(self.examined, of_class)
        marks = np.where(examined[:, None], holds & (positive | self.marked_in_negatives), np.nan)
        kept, comparable = np.zeros((patients, 2 + DRAWS, shape[1]), bool), np.empty(patients)
        for bag, size in enumerate(sizes):
            kept[bag, 0, :size], kept[bag, 1:, :size] = True, kept_tiles(marks[bag, :size], DRAWS, rng)
            comparable[bag] = is_comparable(marks[bag, :size], kept[bag, 1, :size])
        total, weight, tiles = (kept @ np.stack([weights * logits, weights, np.ones(shape)], axis=2)).T
        scores = total / weight + self.reads_size * np.log(tiles)
        columns = dict(zip(("score", *masking_arms(DRAWS)), scores, strict=True))
        columns |= {REMOVED_COLUMN: 1 - tiles[1] / sizes, COMPARABLE_COLUMN: comparable}
        return pd.DataFrame({"patient": np.arange(patients), "label": label, **columns})


READS_THE_FEATURE = "reads only the feature's tiles"
HONEST = {
    READS_THE_FEATURE: Bags(in_feature=2.2, attention=2),
    "the same, with mean pooling": Bags(in_feature=4.5),
    "finds a lesion of a tenth of the bag": Bags(feature_offset=2.5, attention=3, feature_shares=(0, 0.1)),
    "reads the feature's tiles, and others half as well": Bags(in_feature=2, elsewhere=1, attention=1),
}
IGNORING = {
    "shortcut in every tile": Bags(1.5, 1.5),
    "shortcut; attends to the feature, and is erratic elsewhere": Bags(1.5, 1.5, attention=3, noise_elsewhere=2),
    "shortcut; scores the feature high, and half of the negative slides are not outlined": Bags(
        1.5, 1.5, feature_offset=3, attention=1, examined=(0.5, 1)
    ),
    "shortcut; only positive bags hold the feature": Bags(1.5, 1.5, feature_shares=(0, 0.3)),
    "reads the size of the bag": Bags(reads_size=3),
}
FOOLING = {
    "shortcut that is twice as strong in the feature's tiles": Bags(2, 1, attention=1),
    "shortcut; scores the feature high, and its outlines are empty in negative slides": Bags(
        1.5, 1.5, feature_offset=1, attention=1, marked_in_negatives=False
    ),
    "the same, with the feature scored three times as high": Bags(
        1.5, 1.5, feature_offset=3, attention=1, marked_in_negatives=False
    ),
}


def passes(edits: pd.DataFrame) -> bool:
    bags = Cohort(edits, "tile")  # a patient has one row, so nothing needs pooling
    context = Context(CLAIM, skill_outcome(bags.scored()) == "pass", failable_checks=1)
    return feature_of(bags, context).outcome == "pass"


def pass_rates(name: str, sizes: Sequence[int], cohorts: int, seed: int) -> np.ndarray:
    """The smaller cohorts are the first patients of the largest."""
    scenario = (HONEST | IGNORING | FOOLING)[name]
    rngs = (np.random.default_rng([seed, zlib.crc32(name.encode()), number]) for number in range(cohorts))
    drawn = (scenario.edits(max(sizes), rng) for rng in rngs)
    return 100 * np.mean([[passes(edits.head(size)) for size in sizes] for edits in drawn], axis=0)


def simulated_risk(patients: int, of_label: float, of_site: float, rng: Generator) -> EmbeddingRisk:
    """Four sites that go with the label. Each effect is a distance, in standard deviations of one feature."""
    site = rng.integers(len(LINK), size=patients)
    label = rng.random(patients) < np.array(LINK)[site]
    vectors = rng.standard_normal((patients, WIDTH))
    vectors[:, 0] += of_label * (label - 0.5)
    vectors[np.arange(patients), 1 + site] += of_site / np.sqrt(2)
    groups = pd.DataFrame({"patient": range(patients), "label": label, f"{ATTRIBUTE_COLUMN}site": site})
    return embedding_risk("site", groups, vectors, seed=0)


def coverage(indicator: str, of_label: float, patients: int, cohorts: int, seed: int) -> float:
    """Of 0.5, which is each indicator's true value in its row."""
    rngs = (np.random.default_rng([seed, patients, number]) for number in range(cohorts))
    intervals = [getattr(simulated_risk(patients, of_label, 0, rng), indicator) for rng in rngs]
    return 100 * np.mean([each.low <= 0.5 <= each.high for each in intervals if each and each.low is not None])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true", help="update docs/calibration.md")
    options = parser.parse_args()
    fewer = options.cohorts // 4  # only the false alarms must be known to a fraction of a percent
    cohorts = {name: options.cohorts if name in IGNORING else fewer for name in HONEST | IGNORING | FOOLING}
    rates = {name: pass_rates(name, SIZES, count, options.seed) for name, count in cohorts.items()}
    covered = {
        name: np.array([coverage(indicator, of_label, size, fewer, options.seed) for size in SIZES])
        for name, indicator, of_label in (
            ("Decoding AUROC; features hold the label, but not the site", "decoding_auroc", 3),
            ("Robustness index; features hold neither", "robustness_index", 0),
        )
    }

    def cell(values: np.ndarray) -> str:
        return " / ".join(f"{value:.1f}" for value in values)

    worst = np.max([rates[name] for name in IGNORING], axis=0)
    power, least = rates[READS_THE_FEATURE], np.min(list(covered.values()), axis=0)
    targets = [
        Target("A head that ignores the feature passes, at worst", "at most 1", cell(worst), bool((worst <= 1).all())),
        Target(
            "A head that reads only the feature passes",
            "at least any / 90 / 99",
            cell(power),
            bool((power >= (0, 90, 99)).all()),
        ),
        Target(
            "Coverage of the indicators' intervals, at worst", "at least 90", cell(least), bool((least >= 90).all())
        ),
    ]
    kinds = {"Relies on the feature": HONEST, "Ignores it": IGNORING, "Could fool the check": FOOLING}
    rows = [(kind, name, cohorts[name], cell(rates[name])) for kind, scenarios in kinds.items() for name in scenarios]
    tables = {
        "bags": table(["Head", "Scenario", "Cohorts", "Passes"], rows),
        "indicators": table(
            ["Scenario", "Cohorts", "Covered"], [(name, fewer, cell(each)) for name, each in covered.items()]
        ),
    }
    return publish("bags", targets, tables, options.write)


if __name__ == "__main__":
    sys.exit(main())
