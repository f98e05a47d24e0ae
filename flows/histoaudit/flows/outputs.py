"""The files that a run leaves: audit.json, the report and the score tables."""

from importlib.metadata import version

import pandas as pd

from histoaudit.core.atlas import ATLAS_FILE, Atlas, FoldPatients
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import EXTERNAL_FOLD, TrainedFold
from histoaudit.core.schema import Schema
from histoaudit.core.store import digest_of, encode_json
from histoaudit.core.study_result import StudyResult
from histoaudit.core.tables import put_table
from histoaudit.flows.evidence import Audited
from histoaudit.flows.exhibits import exhibits_for
from histoaudit.flows.model_steps import gather
from histoaudit.flows.paper_step import Reproduced
from histoaudit.flows.session import current_session
from histoaudit.flows.tiling_step import TiledCohort
from histoaudit.report.display_items import DisplayItem
from histoaudit.report.page import render_report
from histoaudit.study.loading import Study
from histoaudit.study.spec import StudySpec

AUDIT_FILE = "audit.json"
TABLE_FILES = {"scores.parquet": "tile", "slide_scores.parquet": "slide", "patient_scores.parquet": "patient"}


class RunRecord(Schema):
    plan: str
    files: dict[str, str]  # object keys by file name


def put_outputs(
    plan_key: str, study: Study, cohort: TiledCohort, audited: list[Audited], reproduced: list[Reproduced]
) -> str:
    store, spec = current_session().store, study.spec
    result = StudyResult(
        version=version("histoaudit"),
        synthetic=spec.synthetic,
        planted=study.planted,
        plan_sha256=digest_of(spec.model_dump(mode="json")),
        seed=spec.seed,
        inputs=[
            *study.inputs,
            *(
                InputDigest(kind="slide", name=each.row["slide"], sha256=each.manifest.inputs["slide"])
                for each in cohort.slides
            ),
        ],
        filters=list(study.filtered),
        tiles=cohort.recipe,
        sampling=spec.sampling,
        slides=len(study.slides),
        audits=[each.audit for each in audited],
        excluded_slides=cohort.excluded,
        data=list({each.audit.task: each.models.dataset.summary for each in audited}.values()),
        models=[fold for each in audited for fold in _trained_folds(each, spec)],
        paper=[each.task for each in reproduced],
    )
    files = {
        name: put_table(store, pd.concat([_scores(each, level) for each in audited]), "scores")
        for name, level in TABLE_FILES.items()
    }
    items: list[DisplayItem] = []
    if reproduced:
        from histoaudit.flows.paper_outputs import paper_outputs  # matplotlib takes a second to load

        items, drawn = paper_outputs(result, study, cohort, reproduced)
        files |= {name: store.put(data, name.rpartition(".")[2]) for name, data in drawn.items()}
    page = render_report(result, [exhibits_for(each, cohort) for each in audited], items)
    files["report.html"] = store.put(page.encode(), "html")
    files[AUDIT_FILE] = store.put(encode_json(result, indent=2), "json")
    files[ATLAS_FILE] = store.put_json(_atlas(plan_key, files, cohort, audited))
    return store.put_json(RunRecord(plan=plan_key, files=files), store.key("runs", store.digest_in(plan_key), "json"))


def _atlas(plan_key: str, files: dict[str, str], cohort: TiledCohort, audited: list[Audited]) -> Atlas:
    folds = {
        each.audit.task: [
            FoldPatients(seen=sorted(fold.training | fold.validation), tested=sorted(fold.test))
            for fold in each.models.dataset.folds
        ]
        for each in audited
    }
    return Atlas(
        plan=plan_key,
        audit=files[AUDIT_FILE],
        scores=files["scores.parquet"],
        tilings={slide.row["slide"]: slide.key for slide in cohort.slides},
        folds=folds,
        models=[[outcome.key for outcome in each.models.trained] for each in audited],
    )


def _scores(audited: Audited, level: str) -> pd.DataFrame:
    """A slide or patient with tiles of both classes has no label. An external one has no fold."""
    tiles = audited.scored
    if level == "tile":
        table = tiles[["patient", "slide", "x", "y", "score", "cohort", "fold", "label"]]
    else:
        facts = tiles.groupby(level).agg(cohort=("cohort", "first"), fold=("fold", "first"), label=("label", "mean"))
        table = gather(audited.scoring_outcomes, f"{level}s", "scores").join(facts, on=level)
    table = table.assign(
        fold=table["fold"].astype("Int32").mask(table["fold"] == EXTERNAL_FOLD),
        label=table["label"].astype(float).where(table["label"].astype(float).isin([0, 1])).astype("Int8"),
    )
    table.insert(0, "model", audited.audit.model)
    table.insert(0, "task", audited.audit.task)
    return table


def _trained_folds(audited: Audited, spec: StudySpec) -> list[TrainedFold]:
    folds = []
    started_from = next(model.weights for model in spec.models if model.name == audited.models.name)
    for number, (outcome, card) in enumerate(zip(audited.models.trained, audited.models.cards, strict=True)):
        folds.append(
            TrainedFold(
                task=audited.audit.task,
                model=audited.audit.model,
                fold=number,
                started_from=started_from,
                weights=outcome.manifest.objects["weights"],
                validation_loss=card.selected.loss,
                validation_slide_auroc=card.selected.slide_auroc,
                **card.model_dump(include={"initial_weights", "training", "training_tiles", "selected_step"}),
            )
        )
    return folds
