"""One task's results as the paper computes them. docs/formats.md lists the tables' columns."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from histoaudit.core.associations import Regression, RowLevel
from histoaudit.core.errors import InputError
from histoaudit.core.paper import (
    MODEL_COLUMN,
    ONE_PASS_COLUMN,
    TEST_SET_COLUMN,
    CohortAgreement,
    Level,
    PaperClaim,
    PaperMasking,
    PaperMetrics,
    PaperTask,
    Reproduction,
)
from histoaudit.core.results import INTERNAL
from histoaudit.statistics.agreement import agreement
from histoaudit.statistics.bootstrap import bootstrap
from histoaudit.statistics.evidence import require_columns
from histoaudit.statistics.paper_conclusion import conclude, drop
from histoaudit.statistics.subtypes import mutation_on_subtypes, presence_flags, score_on_subtypes

MASKING_ARMS = ("unmasked", "masked", "permuted")


class Subset(NamedTuple):
    cohort: str
    test_set: str
    level: Level


def reproduce(
    claim: PaperClaim,
    tiles: pd.DataFrame,
    masking: pd.DataFrame | None,
    subtypes: pd.DataFrame | None,
    threads: int = 1,
) -> PaperTask:
    regional = ["region", "truth"] if claim.role == "molecular" else []
    require_columns(tiles, ["patient", "slide", "cohort", "label", *regional], "scores")
    models = {name: name.removeprefix(MODEL_COLUMN) for name in tiles.columns if name.startswith(MODEL_COLUMN)}
    if not models or not (tiles["cohort"] == INTERNAL).any():
        raise InputError("The table of scores needs a model's column and an internal patient.", "missing_column")
    if masking is not None:
        require_columns(masking, ["model", "nuclei", "label", *MASKING_ARMS], "masked scores")
    if subtypes is not None:
        require_columns(subtypes, ["level", "patient", "slide", "label", "subtypes"], "subtypes")
    subsets = dict(_subsets(claim, tiles, list(models)))
    return PaperTask(
        claim=claim,
        regions_in_one_pass=any(name.startswith(ONE_PASS_COLUMN) for name in tiles.columns),
        reproductions=[_reproduction(claim, model, subsets, masking, subtypes, threads) for model in models.values()],
        agreement=[
            CohortAgreement(
                cohort=subset.cohort,
                level=subset.level,
                pairs=agreement(rows[list(models)].rename(columns=models), rows["patient"], claim.seed),
            )
            for subset, rows in subsets.items()
            if subset.level == claim.level and not subset.test_set
        ],
        mutation_on_subtypes=[] if subtypes is None else _mutation_on_subtypes(subtypes),
        notes=[
            f"The test set '{name.removeprefix(TEST_SET_COLUMN)}' holds no whole held-out tile."
            for name in tiles.columns
            if name.startswith(TEST_SET_COLUMN) and not tiles[name].any()
        ],
    )


def _subsets(claim: PaperClaim, tiles: pd.DataFrame, scores: list[str]) -> Iterator[tuple[Subset, pd.DataFrame]]:
    """A slide's or region's score is the median of its tiles'. The internal cohort comes first."""
    test_sets = [name for name in tiles.columns if name.startswith(TEST_SET_COLUMN)]
    for cohort in sorted(tiles["cohort"].unique(), key=lambda name: (name != INTERNAL, name)):
        whole = tiles[tiles["cohort"] == cohort]
        parts = {"": whole} | {name.removeprefix(TEST_SET_COLUMN): whole[whole[name]] for name in test_sets}
        for test_set, rows in parts.items():
            if claim.role != "molecular" and len(rows):
                yield Subset(cohort, test_set, "tile"), rows
            if claim.role != "detection" and len(rows):
                yield Subset(cohort, test_set, "slide"), _medians(rows, ["slide"], scores)
        if claim.role == "molecular" and len(sequenced := whole[whole["region"] >= 0]):
            in_one_pass = {
                name: sequenced.get(name.replace(MODEL_COLUMN, ONE_PASS_COLUMN, 1), sequenced[name]) for name in scores
            }
            sequenced = sequenced.assign(label=sequenced["truth"] == 1, **in_one_pass)
            yield Subset(cohort, "", "region"), _medians(sequenced, ["slide", "region"], scores)


def _medians(tiles: pd.DataFrame, by: list[str], scores: list[str]) -> pd.DataFrame:
    return tiles.groupby(["patient", *by, "label"], as_index=False)[scores].median()


def _reproduction(
    claim: PaperClaim,
    model: str,
    subsets: dict[Subset, pd.DataFrame],
    masking: pd.DataFrame | None,
    subtypes: pd.DataFrame | None,
    threads: int,
) -> Reproduction:
    column = MODEL_COLUMN + model
    # Each subset has its own seed, so that their resamples are independent.
    drawn = {
        subset: bootstrap(rows[column], rows["label"], [claim.seed, zlib.crc32(repr(subset).encode())], threads)
        for subset, rows in subsets.items()
    }
    metrics = [
        PaperMetrics(
            **subset._asdict(),
            count=len(rows),
            positives=rows["label"].sum(),
            patients=rows["patient"].nunique(),
            **{name: each.summary() for name, each in drawn[subset].items()},
        )
        for subset, rows in subsets.items()
    ]
    areas = {subset: each["auroc"] for subset, each in drawn.items() if "auroc" in each and not subset.test_set}
    reference = areas.pop(Subset(INTERNAL, "", claim.level), None)
    drops = {key: drop(key.cohort, reference, area, claim.thresholds) for key, area in areas.items() if reference}
    regions = drops.get(Subset(INTERNAL, "", "region"))
    transfers = [each for subset, each in drops.items() if subset.level == claim.level]
    masked = [] if masking is None else _masking(masking[masking["model"] == model], claim.seed, threads)
    conclusion, reason = conclude(claim, metrics, regions, transfers, masked)
    slides = subsets.get(Subset(INTERNAL, "", "slide"))
    return Reproduction(
        model=model,
        conclusion=conclusion,
        reason=reason,
        metrics=metrics,
        regions_against_slides=regions,
        transfers=transfers,
        masking=masked,
        score_on_subtypes=[] if subtypes is None or slides is None else _score_on_subtypes(slides, column, subtypes),
    )


def _masking(scores: pd.DataFrame, seed: int, threads: int) -> list[PaperMasking]:
    rows = []
    for nuclei, tiles in scores.groupby("nuclei", sort=False):
        if tiles["label"].nunique() < 2:
            continue
        plain, masked, permuted = (
            bootstrap(tiles[arm], tiles["label"], [seed], threads)["weighted_accuracy"] for arm in MASKING_ARMS
        )
        rows.append(
            PaperMasking(
                nuclei=str(nuclei),
                tiles=len(tiles),
                unmasked=plain.summary(),
                masked=masked.summary(),
                permuted=permuted.summary(),
                cost=(plain - masked).summary(0),
                cost_beyond_control=(permuted - masked).summary(0),
            )
        )
    return rows


def _mutation_on_subtypes(subtypes: pd.DataFrame) -> list[Regression]:
    levels: tuple[RowLevel, ...] = ("slide", "region")
    return [
        mutation_on_subtypes(presence_flags(rows["subtypes"]), rows["label"], rows["patient"], level)
        for level in levels
        if len(rows := subtypes[subtypes["level"] == level])
    ]


def _score_on_subtypes(slides: pd.DataFrame, column: str, subtypes: pd.DataFrame) -> list[Regression]:
    """As in the paper, and then given the label."""
    named = subtypes[subtypes["level"] == "slide"].set_index("slide")["subtypes"]
    flags = presence_flags(slides["slide"].map(named))
    return [score_on_subtypes(flags, slides[column], slides["patient"], label) for label in (None, slides["label"])]
