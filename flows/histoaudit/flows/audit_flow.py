"""The audit: slides to tiles, tiles to models, models to verdicts."""

import functools

from prefect import flow

from histoaudit.flows.audited import Audited
from histoaudit.flows.bag_step import audit_bags
from histoaudit.flows.dataset import Dataset, build_dataset
from histoaudit.flows.failures import discreetly
from histoaudit.flows.given_step import Waiting, audit_given, reproduce_scores
from histoaudit.flows.network_step import audit_networks
from histoaudit.flows.outputs import put_outputs, put_waiting
from histoaudit.flows.paper_step import reproduce_task
from histoaudit.flows.plan import Plan, study_of
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import TiledCohort, cohort_of_files, tile_cohort
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import BagSpec, GivenSpec, ModelSpec, NetworkSpec, TilesSpec


@flow(name="histoaudit-audit", persist_result=False)
def audit_flow(plan_key: str) -> str:
    """Run the stored plan, and return the key of the run's record."""
    return discreetly(current_session().store, lambda: audit_plan(plan_key))


def audit_plan(plan_key: str) -> str:
    store = current_session().store
    plan = store.get_json(plan_key, Plan)
    study, spec = study_of(store, plan), plan.spec
    reproduced = {each.name: reproduce_scores(plan, study, each) for each in spec.models if isinstance(each, GivenSpec)}
    jobs = _jobs(plan, study)  # every task is checked before any is trained
    given = [
        audit_given(plan, dataset, model, reproduced[model.name])
        for dataset, model in jobs
        if isinstance(model, GivenSpec)
    ]
    if waiting := [each for each in given if isinstance(each, Waiting)]:
        return put_waiting(plan_key, waiting)
    networks = audit_networks(plan, [(dataset, model) for dataset, model in jobs if isinstance(model, NetworkSpec)])
    heads = [audit_bags(plan, dataset, model) for dataset, model in jobs if isinstance(model, BagSpec)]
    paper = [
        reproduce_task(study, [each for each in networks if each.dataset.name == name])
        for name in spec.tasks
        if spec.profile == "paper"
    ]
    done = {
        (each.audit.task, each.audit.model): each for each in (*given, *networks, *heads) if isinstance(each, Audited)
    }
    return put_outputs(plan_key, study, [done[dataset.name, model.name] for dataset, model in jobs], paper, plan.share)


def _jobs(plan: Plan, study: Study) -> list[tuple[Dataset, ModelSpec]]:
    """Each task with each of its models. Models that cut their tiles alike share them."""

    @functools.cache
    def cohort_of(source: TilesSpec | str) -> TiledCohort:
        """By the recipe, or by the name of a model of feature files."""
        if isinstance(source, TilesSpec):
            return tile_cohort(study, source)
        features = plan.models[source].features
        assert features is not None
        return cohort_of_files(study, features.files)

    dataset_of = functools.cache(lambda name, source, in_folds: build_dataset(study, cohort_of(source), name, in_folds))
    return [
        (
            dataset_of(name, model.tiles(study.spec.tiles) if model.has_pixels else model.name, model.is_trained_here),
            model,
        )
        for name in study.spec.tasks
        for model in study.spec.models_for(name)
    ]
