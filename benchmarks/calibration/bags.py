"""Error rates of the feature check on simulated bags, and coverage of the embedding indicators."""

import argparse
import sys
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from benchmarks.calibration.publish import Target, publish, table
from benchmarks.calibration.scenarios import CLAIM, LINK, rows_of, skill_outcome
from histoaudit.core.results import ATTRIBUTE_COLUMN, REMOVED_COLUMN, EmbeddingRisk
from histoaudit.inference.removal import kept_tiles
from histoaudit.statistics.auroc import auroc
from histoaudit.statistics.challenges import Context
from histoaudit.statistics.embeddings import embedding_risk
from histoaudit.statistics.feature import feature, lies_in_one_class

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
    marked_in_negatives: bool = True

    def __call__(self, patients: int, rng: Generator) -> bool:
        label = rng.random(patients) < 0.5
        scores = np.array([self._scores(each, rng) for each in label])
        bags = pd.DataFrame({"patient": range(patients), "label": label, REMOVED_COLUMN: scores[:, -1]})
        unedited, masked, *controls = (rows_of(column, label) for column in scores.T[:-1])
        context = Context(CLAIM, skill_outcome(unedited) == "pass", failable_checks=1)
        draws = [auroc(each) for each in controls]
        return feature(auroc(unedited), auroc(masked), draws, context, lies_in_one_class(bags)).outcome == "pass"

    def _scores(self, label: bool, rng: Generator) -> list[float]:
        """Whole, without the feature, and in each control; then the share that was removed."""
        tiles = rng.integers(*BAG_TILES) * (2 if label and self.reads_size else 1)
        holds = rng.random(tiles) < self.feature_shares[int(label)] * rng.uniform(0.3, 1.7)
        logits = label * np.where(holds, self.in_feature, self.elsewhere) + self.feature_offset * holds
        logits = logits + rng.standard_normal() + rng.standard_normal(tiles)
        interest = self.attention * holds + 0.5 * rng.standard_normal(tiles)
        marked = holds & (label or self.marked_in_negatives)
        kept = np.vstack([np.ones(tiles, bool), kept_tiles(marked.astype(float), DRAWS, rng)])
        weights, sizes = kept * np.exp(interest), kept.sum(axis=1)
        return [*(weights @ logits / weights.sum(axis=1) + self.reads_size * np.log(sizes)), 1 - sizes[1] / tiles]


HONEST = {
    "reads only the feature's tiles": Bags(in_feature=2.2, attention=2),
    "the same, with mean pooling": Bags(in_feature=4.5),
    "finds a lesion of a tenth of the bag": Bags(feature_offset=2.5, attention=3, feature_shares=(0, 0.1)),
    "reads the feature's tiles, and others half as well": Bags(in_feature=2, elsewhere=1, attention=1),
}
IGNORING = {
    "shortcut in every tile": Bags(1.5, 1.5),
    "the same, attending to the feature": Bags(1.5, 1.5, attention=3),
    "the same, scoring the feature high in both classes": Bags(1.5, 1.5, feature_offset=1, attention=1),
    "the same, with the feature only in positive bags": Bags(1.5, 1.5, feature_shares=(0, 0.3)),
    "reads the size of the bag": Bags(reads_size=3),
}
FOOLING = {
    "shortcut that is twice as strong in the feature's tiles": Bags(2, 1, attention=1),
    "shortcut; the feature is scored high, and outlined only in positive bags": Bags(
        1.5, 1.5, feature_offset=1, attention=1, marked_in_negatives=False
    ),
    "the same, with the feature scored three times as high": Bags(
        1.5, 1.5, feature_offset=3, attention=1, marked_in_negatives=False
    ),
}


def pass_rate(name: str, patients: int, cohorts: int, seed: int) -> float:
    scenario = (HONEST | IGNORING | FOOLING)[name]
    seeds = ([seed, zlib.crc32(name.encode()), patients, number] for number in range(cohorts))
    return 100 * np.mean([scenario(patients, np.random.default_rng(each)) for each in seeds])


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
    rates = {
        name: np.array(
            [pass_rate(name, size, options.cohorts if name in IGNORING else fewer, options.seed) for size in SIZES]
        )
        for name in HONEST | IGNORING | FOOLING
    }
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
    power, least = rates["reads only the feature's tiles"], np.min(list(covered.values()), axis=0)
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
    kinds = {"Relies on the feature": HONEST, "Ignores it": IGNORING, "Fools the check": FOOLING}
    rows = [(kind, name, cell(rates[name])) for kind, scenarios in kinds.items() for name in scenarios]
    tables = {
        "bags": table(["Head", "Scenario", "Passes"], rows),
        "indicators": table(["Scenario", "Covered"], [(name, cell(each)) for name, each in covered.items()]),
    }
    return publish("bags", targets, tables, options.write)


if __name__ == "__main__":
    sys.exit(main())
