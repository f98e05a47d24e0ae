"""Audits a model that was trained elsewhere, once it has reproduced its owner's scores."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd
from scipy.special import expit

from histoaudit.core.errors import InputError
from histoaudit.core.model_card import GivenCard
from histoaudit.core.results import EXTERNAL_FOLD
from histoaudit.core.stages import Manifest
from histoaudit.core.study_result import GUIDED_GRADCAM, OCCLUSION, Predictor
from histoaudit.core.tables import get_table
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.audited import Audited, reach_verdict
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset, tiles_in_scope
from histoaudit.flows.evidence import gather_evidence
from histoaudit.flows.exhibits import exhibits_for
from histoaudit.flows.model_steps import FoldModels, gather, shards
from histoaudit.flows.plan import Plan, StagedModel
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import tile_cohort
from histoaudit.study.aggregation import slide_scores
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import GivenSpec
from histoaudit.study.own_scores import MIN_DISTINCT_SCORES, Match
from histoaudit.v1.inference_pb2 import ScoreTilesRequest

ORIGINS = {
    "factory": "built by {source}",
    "export": "the torch.export program {source}",
    "torchscript": "the TorchScript program {source}",
    "onnx": "the ONNX graph {source}",
    "timm": "timm's {source}",
    "torchvision": "torchvision's {source}",
    "closed": "a closed product, whose scores of unlabelled, shuffled images came back in {source}",
}
LOOKS_LIKE_PROBABILITY = (
    "Every score lies between 0 and 1, though the model's card says 'output: logit'. If they are probabilities, "
    "AUROC is right but sensitivity and specificity are not."
)


@dataclass(frozen=True)
class Waiting:
    """A closed product, and the tables of the images that it has yet to score."""

    model: str
    unscored: list[str]


def reproduce_scores(plan: Plan, study: Study, model: GivenSpec) -> str:
    """Raises on a mismatch, before any other slide is tiled. Returns a sentence for the methods."""
    staged = plan.models[model.name]
    task, key = next(iter(staged.manifests.items()))

    def scores_of(slides: pd.Series) -> pd.DataFrame:
        return _scores_of(replace(study, slides=study.slides[study.slides["slide"].isin(slides)]), model, task, key)

    return require_own_scores(staged, model, task, scores_of)


def require_own_scores(
    staged: StagedModel, model: GivenSpec, task: str, scores_of: Callable[[pd.Series], pd.DataFrame]
) -> str:
    """`scores_of` gives the scored tiles of the slides that it is given."""
    if staged.own_scores is None:
        return "" if model.closed else "No scores of its owner's were given to reproduce."
    own, key = get_table(current_session().store, staged.own_scores, "scores"), staged.manifests[task]
    scores = scores_of(own["slide"])
    places = own.columns.drop("own_score").tolist()
    scores = scores if "x" in own else slide_scores(scores, how=model.aggregate)
    pairs = own.merge(scores[[*places, "score"]], on=places)
    if pairs["own_score"].nunique() < MIN_DISTINCT_SCORES:
        raise InputError(
            f"{model.scores}: only {len(pairs)} of its rows are of tiles or slides that the task '{task}' uses. "
            "A tile's x and y are its corner at level 0, as 'histoaudit tile' gives them. Or give a score for each "
            "slide.",
            "too_few_scores",
        )
    as_given = -pairs["score"] if given_card(key).negated else pairs["score"]
    match = Match.of(pairs.assign(score=as_given if model.speaks_in_logits else expit(as_given)))
    left_out = f" {len(own) - len(pairs)} more rows were not of the task's tiles." if len(pairs) < len(own) else ""
    return match.require(model.tolerance, str(model.scores), model.name) + left_out


def _scores_of(study: Study, model: GivenSpec, task: str, key: str) -> pd.DataFrame:
    cohort = tile_cohort(study, model.tiles(study.spec.tiles))
    tiles = pd.concat(
        [tiles_in_scope(study, each, study.spec.tasks[task]) for each in cohort.slides], ignore_index=True
    )
    assert cohort.recipe is not None
    lists = [
        put_tile_list(current_session().store, part, cohort.recipe, ["patient", "slide"])
        for part in shards(tiles.assign(fold=EXTERNAL_FOLD))
    ]
    outcomes = fan_out("Reproducing your scores", [ScoreTilesRequest(models=[key], tiles=each) for each in lists])
    return gather(outcomes, "tiles", "scores") if outcomes else tiles.assign(score=0.0)


def audit_given(plan: Plan, dataset: Dataset, model: GivenSpec, reproduced: str) -> Audited | Waiting:
    staged, sampling = plan.models[model.name], plan.spec.sampling
    models = FoldModels(dataset, model.name, [staged.manifests[dataset.name]])
    saliency = "" if model.closed else GUIDED_GRADCAM if model.layer else OCCLUSION
    saliency_tiles = {"": 0, GUIDED_GRADCAM: sampling.saliency_tiles, OCCLUSION: sampling.occlusion_tiles}[saliency]
    evidence = gather_evidence(plan, models, ["audit"], saliency_tiles, random_baseline=False)
    if models.unscored:
        return Waiting(model.name, models.unscored)
    card = given_card(models.keys[0])
    claim = plan.spec.claim(dataset.name, model.name, dataset.classes[1])
    claim = claim.model_copy(update={"threshold": card.threshold_logit, "aggregate": model.aggregate})
    request = evidence.request(claim, staged.past.overlap(evidence.scored["patient"].unique()))
    audit = reach_verdict(request)
    if model.speaks_in_logits and (evidence.scored["score"] * (-1 if card.negated else 1)).between(0, 1).all():
        audit = audit.model_copy(update={"notes": [*audit.notes, LOOKS_LIKE_PROBABILITY]})
    return Audited(
        dataset=dataset,
        audit=audit,
        predictor=Predictor(
            task=dataset.name,
            model=model.name,
            tiles=models.recipe,
            within=dataset.task.within,
            aggregate=model.aggregate,
            trained_here=False,
            description=f"{_described(model, card)} {reproduced}".strip(),
            saliency=saliency,
        ),
        model_keys=models.keys,
        scored=evidence.scored,
        scores_key=request.scores,
        exhibits=exhibits_for(evidence, with_unlabelled=not model.closed),
        seen_patients=list(staged.past.patients),
    )


def given_card(manifest_key: str) -> GivenCard:
    store = current_session().store
    return store.get_json(store.get_json(manifest_key, Manifest).objects["card"], GivenCard)


def origin_of(model: GivenSpec) -> str:
    weights = f" with the weights in {model.weights}" if model.weights else ""
    return ORIGINS[model.form].format(source=model.source) + weights


def _described(model: GivenSpec, card: GivenCard) -> str:
    mean, std = (", ".join(f"{value:g}" for value in values) for values in (model.mean, model.std))
    text = f"'{model.name}' is {origin_of(model)}, and was audited as it is."
    if not model.closed:
        text += f" Its input was RGB from 0 to 1, less ({mean}) and divided by ({std})."
    if card.negated:
        text += f" Its output is the {model.output} of '{model.positive}', and was negated."
    return text
