"""The audit: slides to tiles, tiles to models, models to verdicts."""

from prefect import flow

from histoaudit.flows.dataset import build_dataset
from histoaudit.flows.evidence import audit_task
from histoaudit.flows.failures import discreetly
from histoaudit.flows.model_steps import train_all
from histoaudit.flows.outputs import put_outputs
from histoaudit.flows.paper_step import reproduce_task
from histoaudit.flows.plan import Plan, study_of
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import tile_cohort


@flow(name="histoaudit-audit", persist_result=False)
def audit_flow(plan_key: str) -> str:
    """Run the stored plan, and return the key of the run's record."""
    session = current_session()
    try:
        return discreetly(session.store, lambda: _audit(plan_key))
    except BaseException:
        session.client.close()  # or Prefect would wait for every call that is under way
        raise


def _audit(plan_key: str) -> str:
    store = current_session().store
    plan = store.get_json(plan_key, Plan)
    study = study_of(store, plan)
    cohort = tile_cohort(study)
    # Every task is checked before any is trained.
    datasets = [build_dataset(study, cohort, name) for name in plan.spec.tasks]
    models_by_task = train_all(plan, datasets, cohort.recipe)
    survey = cohort.survey()
    by_task = {name: audit_task(plan, survey, networks) for name, networks in models_by_task.items()}
    reproduced = [
        reproduce_task(study, plan.expectations[name], audited)
        for name, audited in by_task.items()
        if plan.spec.profile == "paper"
    ]
    return put_outputs(plan_key, study, cohort, [each for audited in by_task.values() for each in audited], reproduced)
