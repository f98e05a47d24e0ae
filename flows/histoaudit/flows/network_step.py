"""Trains the paper's networks, fold by fold, and audits them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from histoaudit.core.messages import to_message
from histoaudit.core.results import MASKING_FORMS, TrainedFold
from histoaudit.core.study_result import GUIDED_GRADCAM, Predictor
from histoaudit.core.tile_lists import put_tile_list
from histoaudit.flows.audited import Audited, noting_unknown_start, reach_verdict
from histoaudit.flows.calls import fan_out
from histoaudit.flows.dataset import Dataset
from histoaudit.flows.evidence import TileEvidence, gather_evidence
from histoaudit.flows.exhibits import exhibits_for
from histoaudit.flows.model_steps import FoldModels
from histoaudit.flows.plan import Plan
from histoaudit.flows.session import current_session
from histoaudit.study.model_specs import NetworkSpec
from histoaudit.study.sampling import fold_seed
from histoaudit.v1 import training_pb2


@dataclass(frozen=True, kw_only=True)
class AuditedNetwork(Audited):
    evidence: TileEvidence


def audit_networks(plan: Plan, jobs: Sequence[tuple[Dataset, NetworkSpec]]) -> list[AuditedNetwork]:
    """Every fold of every network and task goes out to train at once."""
    trained = iter(fan_out("Training folds", [each for job in jobs for each in _training_requests(plan, *job)]))
    return [
        _audit(plan, FoldModels(dataset, network.name, [next(trained).key for _ in dataset.folds]), network)
        for dataset, network in jobs
    ]


def _training_requests(plan: Plan, dataset: Dataset, network: NetworkSpec) -> Iterator[training_pb2.TrainModelRequest]:
    store, recipe, training = current_session().store, dataset.recipe, dataset.task.training
    validation_columns = ["label"] + ["slide"] * (training.select == "slide_auroc")
    for number, fold in enumerate(dataset.folds):
        yield training_pb2.TrainModelRequest(
            architecture=network.name,
            initial_weights=plan.models[network.name].initial_weights,
            training_tiles=put_tile_list(store, dataset.of(fold.training), recipe, ["label"]),
            validation_tiles=put_tile_list(store, dataset.of(fold.validation), recipe, validation_columns),
            recipe=to_message(training.recipe(network.name), training_pb2.TrainingRecipe),
            seed=fold_seed(plan.spec.seed, number),
        )


def _audit(plan: Plan, models: FoldModels, network: NetworkSpec) -> AuditedNetwork:
    dataset, names = models.dataset, {"task": models.dataset.name, "model": models.name}
    evidence = gather_evidence(plan, models, MASKING_FORMS, plan.spec.sampling.saliency_tiles, random_baseline=True)
    # Each patient is scored by the one fold model that never saw them, unless the weights that it started from did.
    past, claim = plan.models[network.name].past, plan.spec.claim(dataset.name, models.name, dataset.classes[1])
    request = evidence.request(claim, past.overlap(evidence.scored["patient"].unique()))
    return AuditedNetwork(
        dataset=dataset,
        audit=noting_unknown_start(reach_verdict(request), past),
        predictor=Predictor(**names, tiles=models.recipe, within=dataset.task.within, saliency=GUIDED_GRADCAM),
        model_keys=models.keys,
        scored=evidence.scored,
        scores_key=request.scores,
        exhibits=exhibits_for(evidence),
        trained_folds=[
            TrainedFold(
                **names,
                fold=number,
                started_from=network.weights,
                weights=objects["weights"],
                validation_loss=card.selected.loss,
                validation_slide_auroc=card.selected.slide_auroc,
                **card.model_dump(include={"initial_weights", "training", "training_tiles", "selected_step"}),
            )
            for number, (objects, card) in enumerate(zip(models.objects, models.cards, strict=True))
        ],
        seen_patients=list(past.patients),
        evidence=evidence,
    )
