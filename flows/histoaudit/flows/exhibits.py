"""Chooses the slides and tiles that the report shows."""

import itertools

import pandas as pd

from histoaudit.core.packs import PackedImages
from histoaudit.core.results import INTERNAL
from histoaudit.core.tile_lists import MASK_IMAGES
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.evidence import TileEvidence
from histoaudit.flows.session import current_session
from histoaudit.report.figures import Exhibits, SlideExhibit, TileExhibit

SLIDES_SHOWN = 4
TILES_SHOWN_PER_CLASS = 4


def exhibits_for(evidence: TileEvidence, with_unlabelled: bool = True) -> Exhibits:
    dataset, scored = evidence.models.dataset, evidence.scored
    chosen = slides_to_show(dataset)
    if with_unlabelled:
        scored = evidence.models.score(dataset.tiles[dataset.tiles["slide"].isin(chosen)])
    tiles = [] if evidence.explained is None else _tiles(evidence.explained)
    return Exhibits(slide_exhibits(dataset, chosen, scored), tiles)


def slides_to_show(dataset: Dataset) -> list[str]:
    """Chosen by their labels alone, so that the choice cannot flatter the model."""
    labels = dataset.labelled[dataset.labelled["cohort"] == INTERNAL].groupby("slide")["label"]
    counts = pd.DataFrame({"positive": labels.sum(), "negative": labels.size() - labels.sum()})
    counts["rarer"] = counts.min(axis=1)
    by_class = [
        counts.sort_values(["rarer", name], ascending=False, kind="stable").index for name in ("positive", "negative")
    ]
    return list(dict.fromkeys(itertools.chain(*zip(*by_class, strict=True))))[:SLIDES_SHOWN]


def slide_exhibits(dataset: Dataset, chosen: list[str], scored: pd.DataFrame) -> list[SlideExhibit]:
    manifests = {slide.row["slide"]: slide.manifest for slide in dataset.cohort.slides if slide.row["slide"] in chosen}
    shown = []
    for name in chosen:
        facts, tiles = manifests[name].summary, scored[scored["slide"] == name]
        column, row = (tiles[axis].to_numpy() // facts["side_level0_px"] for axis in "xy")
        thumbnail = current_session().store.get(manifests[name].objects["thumbnail"])
        shown.append(
            SlideExhibit(
                name,
                thumbnail,
                (facts["rows"], facts["columns"]),
                (row, column),
                tiles["score"].to_numpy(),
                tiles["label"].to_numpy(),
                tiles["attention"].to_numpy() if "attention" in tiles else None,
            )
        )
    return shown


def _tiles(explained: pd.DataFrame) -> list[TileExhibit]:
    """The most confident calls of each class, right or wrong, one per patient."""
    positive, negative = (
        explained[explained["explains_positive"] == call]
        .sort_values("score", ascending=not call, kind="stable")
        .drop_duplicates("patient")
        .head(TILES_SHOWN_PER_CLASS)
        for call in (True, False)
    )
    return tile_exhibits(pd.concat([positive, negative]))


def tile_exhibits(chosen: pd.DataFrame) -> list[TileExhibit]:
    store = current_session().store
    tiles, saliency = (PackedImages(store, chosen, name) for name in ("tile", "saliency"))
    masks = [PackedImages(store, chosen, name) for name in MASK_IMAGES if f"{name}_object" in chosen]
    return [
        TileExhibit(
            tiles[i], saliency[i], (masks[0][i], masks[1][i]) if masks else None, bool(label), bool(call), score
        )
        for i, (label, call, score) in enumerate(
            chosen[["label", "explains_positive", "score"]].itertuples(index=False)
        )
    ]
