"""The folder `paper`: tables, figures, and tiles for a pathologist to read."""

import hashlib
from collections.abc import Sequence

import pandas as pd
import shapely

from histoaudit.core.packs import PackedImages
from histoaudit.core.paper import MODEL_COLUMN, ONE_PASS_COLUMN, PAPER_FOLDER
from histoaudit.core.results import INTERNAL
from histoaudit.core.study_result import StudyResult
from histoaudit.core.tables import encode_table
from histoaudit.flows.exhibits import tile_exhibits
from histoaudit.flows.model_steps import with_masks
from histoaudit.flows.paper_step import Reproduced
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import TiledSlide
from histoaudit.report import review
from histoaudit.report.display_items import DisplayItem
from histoaudit.report.paper_figures import PaperExhibits, SlideMap
from histoaudit.report.paper_items import display_items, suffixes
from histoaudit.study.loading import Study
from histoaudit.study.spreadsheets import to_csv

TILES_SHOWN_PER_CLASS = 3
TILE_FACTS = ["patient", "slide", "x", "y", "class", "score"]
EXTENSIONS = {"jpeg": "jpg", "png": "png"}


def paper_outputs(
    result: StudyResult, exhibits: Sequence[PaperExhibits], reproduced: Sequence[Reproduced]
) -> tuple[list[DisplayItem], dict[str, bytes]]:
    """What the report shows, and the files by their paths."""
    items = display_items(result, exhibits)
    files = {name: data for item in items for name, data in item.files().items()}
    for each, suffix in zip(reproduced, suffixes(result.paper), strict=True):
        files |= _for_review(each, each.task.claim.role + suffix)
    files["scores.parquet"] = encode_table(pd.concat(_scores(each) for each in reproduced), "scores")
    return items, {f"{PAPER_FOLDER}/{name}": data for name, data in files.items()}


def _scores(reproduced: Reproduced) -> pd.DataFrame:
    tiles = reproduced.tiles.assign(task=reproduced.task.claim.task).astype({"label": "int8"})
    models = {MODEL_COLUMN + each.model: each.model for each in reproduced.task.reproductions}
    facts = ["task", "patient", "slide", "x", "y", "cohort", "label"]
    return tiles[[*facts, *models]].rename(columns=models).melt(facts, var_name="model", value_name="score")


def _featured_tiles(reproduced: Reproduced) -> pd.DataFrame:
    tiles, claim = reproduced.tiles, reproduced.task.claim
    classes = tiles["label"].map({True: claim.positive, False: claim.negative})
    return tiles.assign(score=tiles[MODEL_COLUMN + reproduced.task.featured_model], **{"class": classes})


def _for_review(reproduced: Reproduced, stem: str) -> dict[str, bytes]:
    """Only labels within slides can be checked by eye, so only they get a blinded mix."""
    models, tiles = reproduced.featured, _featured_tiles(reproduced)
    tiles = tiles[tiles["cohort"] == INTERNAL]

    def archived(rows: pd.DataFrame, sheet: pd.DataFrame) -> bytes:
        images = PackedImages(current_session().store, rows, "tile")
        return review.archive(sheet, [images[row] for row in range(len(images))])

    surest = review.numbered(review.most_confident(tiles), EXTENSIONS[models.recipe.encoding])
    files = {f"confident_{stem}.zip": archived(surest, surest[["file", *TILE_FACTS]])}
    if reproduced.task.claim.role == "detection":
        mix = review.numbered(review.blinded_mix(tiles, models.dataset.seed), EXTENSIONS[models.recipe.encoding])
        key = to_csv(mix[["file", *TILE_FACTS, "error"]])
        # Named by its content, so that a later run cannot replace the key to tiles that someone is reading.
        name = f"reread_{stem}_{hashlib.sha256(key).hexdigest()[:8]}"
        files[f"{name}.zip"] = archived(mix, mix[["file"]].assign(your_reading="", comment=""))
        files[f"{name}_key.csv"] = key
    return files


def exhibits_of(study: Study, reproduced: Reproduced) -> PaperExhibits:
    models, tiles = reproduced.featured, _featured_tiles(reproduced)
    surest = review.most_confident(tiles[tiles["cohort"] == INTERNAL], TILES_SHOWN_PER_CLASS)
    masked = with_masks(surest.sort_index(), models.recipe, reproduced.masks)
    explained = surest.sort_index() if masked is None else masked
    slides = {slide.row["slide"]: slide for slide in models.dataset.cohort.slides}
    return PaperExhibits(
        [_slide_map(study, slides[name], reproduced, tiles) for name in _slides_to_show(tiles)],
        tile_exhibits(explained.join(models.explain(explained)).loc[surest.index]),
        surest[TILE_FACTS],
        models.recipe.size_px * models.recipe.mpp,
        reproduced.masks,
    )


def _slides_to_show(tiles: pd.DataFrame) -> list[str]:
    """One of each class or, where labels vary within slides, of two cohorts: that with most of its rarer truth."""
    if "region" in tiles and (tiles["region"] >= 0).any():
        tiles = tiles[tiles["region"] >= 0]
    truth = (tiles["truth"] == 1 if "truth" in tiles else tiles["label"]).groupby(tiles["slide"])
    slides = tiles.groupby("slide").agg(cohort=("cohort", "first"), share=("label", "mean"), tiles=("label", "size"))
    slides = slides.assign(
        rarer=truth.sum().clip(upper=truth.size() - truth.sum()), external=slides["cohort"] != INTERNAL
    )
    slides = slides.sort_values(["external", "rarer", "tiles"], ascending=[True, False, False], kind="stable")
    kinds = slides.drop_duplicates("share" if slides["share"].isin([0, 1]).all() else "external")
    return list(dict.fromkeys([*kinds.index, *slides.index]))[:2]


def _slide_map(study: Study, slide: TiledSlide, reproduced: Reproduced, labelled: pd.DataFrame) -> SlideMap:
    models, facts, name = reproduced.featured, slide.manifest.summary, slide.row["slide"]
    tiles = models.score(models.dataset.tiles[models.dataset.tiles["slide"] == name])
    tiles["score"] = labelled["score"].reindex(tiles.index).fillna(tiles["score"])  # the median over repeated tests
    regions = pd.DataFrame(columns=["x", "y", "width", "height", "truth", "score"])
    if "region" in tiles and study.regions is not None:
        column = ONE_PASS_COLUMN + models.name if reproduced.task.regions_in_one_pass else "score"
        sequenced = labelled[(labelled["slide"] == name) & (labelled["region"] >= 0)]
        scored = sequenced.groupby("region").agg(truth=("truth", "first"), score=(column, "median"))
        regions = study.regions.join(scored, how="inner")[regions.columns]
    task, drawn = models.dataset.task, study.outlines.get(slide.row["annotation"])
    found = drawn.find(task.within or str(task.label.positive)) if drawn else None
    rings = shapely.get_rings(shapely.get_parts(drawn.areas[found] if drawn and found else shapely.Polygon()))
    return SlideMap(
        name,
        slide.row["cohort"],
        current_session().store.get(slide.manifest.objects["thumbnail"]),
        (facts["rows"], facts["columns"]),
        facts["side_level0_px"],
        facts["slide_mpp"],
        tiles[["x", "y", "score", "label"]],
        [shapely.get_coordinates(ring) for ring in rings],
        regions,
    )
