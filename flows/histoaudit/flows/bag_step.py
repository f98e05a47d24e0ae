"""Audits a head on frozen features: one that is trained here fold by fold, or the user's own."""

from dataclasses import replace

import pandas as pd

from histoaudit.core.bags import put_bag_list
from histoaudit.core.encoder_card import MAX_TRAINING_VALUES, HeadCard, HeadKind
from histoaudit.core.messages import to_message
from histoaudit.core.results import ATTRIBUTE_COLUMN, EXTERNAL_FOLD, INTERNAL, NO_REGION, REGION_SCORE_COLUMN
from histoaudit.core.stages import Outcome
from histoaudit.core.study_result import BagModel, Predictor, TrainedHead
from histoaudit.core.tables import put_table
from histoaudit.flows.audited import Audited, audit_request, noting_unknown_start, reach_verdict
from histoaudit.flows.bag_calls import FoldHeads, slide_features
from histoaudit.flows.bag_evidence import BagEdits
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.exhibits import slide_exhibits, slides_to_show
from histoaudit.flows.given_step import given_card, origin_of, require_own_scores
from histoaudit.flows.plan import Plan, StagedFeatures
from histoaudit.flows.session import current_session
from histoaudit.report.figures import Exhibits
from histoaudit.study.model_specs import BagSpec, GivenHeadSpec
from histoaudit.study.sampling import at_most_per_slide, fold_seed
from histoaudit.v1 import training_pb2

HEADS: dict[HeadKind, str] = {"linear": "a linear head on the mean features", "attention": "a gated-attention head"}


def audit_bags(plan: Plan, dataset: Dataset, model: BagSpec) -> Audited:
    store, staged = current_session().store, plan.models[model.name]
    features = staged.features
    assert features is not None
    reproduced = _reproduced(plan, dataset, model.head) if isinstance(model.head, GivenHeadSpec) else ""
    dataset, by_slide = _with_bags(dataset, features), dataset.task.has_slide_bags
    claim = plan.spec.claim(dataset.name, model.name, dataset.classes[1]).model_copy(update={"bags": by_slide})
    if isinstance(model.head, GivenHeadSpec):
        heads, trained = FoldHeads(dataset, [staged.manifests[dataset.name]]), []
        claim = claim.model_copy(update={"threshold": given_card(heads.keys[0]).threshold_logit})
        head = f"a head that is {origin_of(model.head)}, audited as it is. {reproduced}"
    else:
        most = _tiles_that_fit(dataset, features.width)
        outcomes = fan_out(
            "Training heads", [_training(dataset, model, fold, most) for fold in range(len(dataset.folds))]
        )
        heads, trained = FoldHeads(dataset, [each.key for each in outcomes]), list(map(_record, outcomes))
        head = _trained_as(model, most)
    scored = _scored(heads)
    request = audit_request(claim, dataset, scored, staged.past.overlap(scored["patient"].unique()))
    request.from_feature_files, request.embeddings = not features.encoder, _put_embeddings(scored)
    editor = BagEdits(heads, features.encoder, plan.expectations[dataset.name], plan.spec.sampling)
    if (edits := editor.of_slides(scored) if by_slide else editor.of_tiles(scored)) is not None:
        request.edits = put_table(store, edits, "scores")
    audit = reach_verdict(request)
    if model.is_trained_here:
        audit = noting_unknown_start(audit, staged.past)
    source = f"'{model.name}' took {features.width} features a tile from {features.origin}."
    return Audited(
        dataset=dataset,
        audit=audit,
        predictor=Predictor(
            task=dataset.name,
            model=model.name,
            tiles=dataset.cohort.recipe,
            within=dataset.task.within,
            trained_here=model.is_trained_here,
            description=f"{source} They went to {head}".strip(),
            bags=BagModel(
                encoder=features.encoder,
                files=features.kind,
                tile_level0_px=model.tile_level0_px,
                by_slide=by_slide,
                folds=trained,
            ),
        ),
        model_keys=heads.keys,
        scored=scored,
        scores_key=request.scores,
        exhibits=_exhibits(heads),
        seen_patients=list(staged.past.patients),
    )


def _with_bags(dataset: Dataset, features: StagedFeatures) -> Dataset:
    """A slide is a bag if the label is the slide's. Grouping tiles by labels of their own would give those away."""
    used = {*dataset.all_labelled["slide"].unique(), *dataset.tiles["slide"].unique()}
    slides = [each for each in dataset.cohort.slides if each.row["slide"] in used]
    located = slide_features(slides, dataset.recipe, features.encoder) if features.encoder else None

    def bagged(tiles: pd.DataFrame) -> pd.DataFrame:
        tiles = tiles if located is None else tiles.join(located, on=["slide", "x", "y"])
        return tiles.assign(bag=tiles["slide"] if dataset.task.has_slide_bags else tiles.index)

    return replace(dataset, tiles=bagged(dataset.tiles), all_labelled=bagged(dataset.all_labelled))


def _tiles_that_fit(dataset: Dataset, width: int) -> int | None:
    """Of each slide, if memory does not hold all that train."""
    tiles = dataset.of(frozenset[str]().union(*(fold.training | fold.validation for fold in dataset.folds)))
    return (
        None if len(tiles) * width <= MAX_TRAINING_VALUES else MAX_TRAINING_VALUES // (width * tiles["slide"].nunique())
    )


def _training(dataset: Dataset, model: BagSpec, number: int, most: int | None) -> training_pb2.TrainHeadRequest:
    def bags_of(patients: frozenset[str]) -> str:
        tiles = dataset.of(patients)
        return put_bag_list(
            current_session().store, at_most_per_slide(tiles, most, dataset.seed) if most else tiles, ["label"]
        )

    return training_pb2.TrainHeadRequest(
        kind=str(model.head),
        training_bags=bags_of(dataset.folds[number].training),
        validation_bags=bags_of(dataset.folds[number].validation),
        recipe=to_message(model.training, training_pb2.HeadRecipe),
        seed=fold_seed(dataset.seed, number),
    )


def _record(outcome: Outcome) -> TrainedHead:
    objects = outcome.manifest.objects
    card = current_session().store.get_json(objects["card"], HeadCard)
    return TrainedHead(
        weights=objects["weights"],
        training_tiles=card.training_tiles,
        selected_step=card.selected.step,
        validation_loss=card.selected.loss,
    )


def _trained_as(model: BagSpec, most: int | None) -> str:
    assert isinstance(model.head, str)
    recipe = model.training
    sampled = f" of at most {most} tiles, as memory held no more" if most else ""
    return (
        f"{HEADS[model.head]}, trained for {recipe.epochs} epochs with AdamW at a learning rate of "
        f"{recipe.learning_rate:g}, in class-balanced batches of {recipe.batch_size} bags{sampled}. "
        "The epoch with the lowest validation loss was kept."
    )


def _reproduced(plan: Plan, dataset: Dataset, head: GivenHeadSpec) -> str:
    """On the tiles of the head's first task, and before any other slide is encoded."""
    staged = plan.models[head.name]
    if dataset.name != next(iter(staged.manifests)):
        return ""

    def scores_of(slides: pd.Series) -> pd.DataFrame:
        assert staged.features is not None
        tiles = dataset.tiles[dataset.tiles["slide"].isin(slides)].assign(fold=EXTERNAL_FOLD)
        if tiles.empty:
            return tiles.assign(score=0.0)
        few = _with_bags(replace(dataset, tiles=tiles, all_labelled=tiles), staged.features)
        return tiles.join(FoldHeads(few, [staged.manifests[dataset.name]]).score(few.tiles))

    return require_own_scores(staged, head, dataset.name, scores_of)


def _scored(heads: FoldHeads) -> pd.DataFrame:
    tiles = heads.dataset.labelled
    scored = tiles.join(heads.score(tiles))
    if heads.dataset.task.region_truth and heads.dataset.task.has_slide_bags:
        regions = tiles[tiles["region"] != NO_REGION]
        bags = regions.assign(bag=regions.groupby(["slide", "region"]).ngroup())
        scored[REGION_SCORE_COLUMN] = heads.score(bags)["score"].reindex(scored.index, fill_value=0.0)
    return scored


def _put_embeddings(scored: pd.DataFrame) -> str:
    tiles = scored[scored["cohort"] == INTERNAL]
    if not (attributes := [name for name in tiles.columns if name.startswith(ATTRIBUTE_COLUMN)]):
        return ""
    alike = tiles.assign(bag=tiles.groupby(["slide", "label", *attributes]).ngroup())
    return put_bag_list(current_session().store, alike, ["patient", "label", *attributes])


def _exhibits(heads: FoldHeads) -> Exhibits:
    dataset, chosen = heads.dataset, slides_to_show(heads.dataset)
    tiles = dataset.tiles[dataset.tiles["slide"].isin(chosen)]
    scores = heads.score(tiles)
    shown = tiles.assign(score=scores["tile_score"])
    attends = dataset.task.has_slide_bags and scores["attention"].notna().all()
    return Exhibits(slide_exhibits(dataset, chosen, shown.join(scores["attention"]) if attends else shown), [])
