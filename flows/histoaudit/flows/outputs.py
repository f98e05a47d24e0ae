"""The files that a run leaves: audit.json, the report and the score tables."""

from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version

import pandas as pd
from pydantic import Field

from histoaudit.core.atlas import ATLAS_FILE, Atlas, AuditPlaces, FoldPatients
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import EXTERNAL_FOLD, TaskData
from histoaudit.core.schema import Schema
from histoaudit.core.stages import Manifest
from histoaudit.core.store import digest_of, encode_json
from histoaudit.core.study_result import Comparison, StudyResult
from histoaudit.core.tables import put_table
from histoaudit.flows.audited import Audited
from histoaudit.flows.calls import fan_out
from histoaudit.flows.given_step import Waiting
from histoaudit.flows.paper_step import LEAKS, Reproduced
from histoaudit.flows.session import current_session
from histoaudit.flows.shared_outputs import shared_outputs
from histoaudit.flows.tiling_step import TiledCohort
from histoaudit.report.display_items import DisplayItem
from histoaudit.report.page import render_report
from histoaudit.study.aggregation import patient_scores, slide_scores
from histoaudit.study.loading import Study
from histoaudit.v1.statistics_pb2 import CompareModelsRequest, Contender

AUDIT_FILE = "audit.json"
TABLE_FILES = {"scores.parquet": "tile", "slide_scores.parquet": "slide", "patient_scores.parquet": "patient"}


class RunRecord(Schema):
    plan: str
    files: dict[str, str]  # object keys by file name
    unscored: dict[str, list[str]] = Field(
        default_factory=dict
    )  # by closed product; there are no files until it is empty


def put_waiting(plan_key: str, waiting: list[Waiting]) -> str:
    unscored: dict[str, list[str]] = defaultdict(list)
    for each in waiting:
        unscored[each.model] += each.unscored
    return current_session().store.put_json(RunRecord(plan=plan_key, files={}, unscored=unscored))


def put_outputs(plan_key: str, study: Study, audited: list[Audited], reproduced: list[Reproduced], share: bool) -> str:
    store, spec = current_session().store, study.spec
    cohorts = list({id(each.dataset.cohort): each.dataset.cohort for each in audited}.values())
    slides = {each.row["slide"]: each.manifest.inputs["slide"] for cohort in cohorts for each in cohort.slides}
    result = StudyResult(
        version=version("histoaudit"),
        synthetic=spec.synthetic,
        planted=study.planted,
        plan_sha256=digest_of(spec.model_dump(mode="json")),
        seed=spec.seed,
        inputs=[*study.inputs, *(InputDigest(kind="slide", name=name, sha256=each) for name, each in slides.items())],
        filters=list(study.filtered),
        sampling=spec.sampling,
        slides=len(study.slides),
        audits=[each.audit for each in audited],
        excluded_slides=list({each.slide: each for cohort in cohorts for each in cohort.excluded}.values()),
        data=list(_data(audited)),
        predictors=[each.predictor for each in audited],
        models=[fold for each in audited for fold in each.trained_folds],
        comparisons=_comparisons(audited),
        paper=[each.task for each in reproduced],
    )
    tables = {name: pd.concat([_scores(each, level) for each in audited]) for name, level in TABLE_FILES.items()}
    files = {name: put_table(store, table, "scores") for name, table in tables.items()}
    exhibits, paper_exhibits = [each.exhibits for each in audited], []
    items: list[DisplayItem] = []
    drawn: dict[str, bytes] = {}
    if reproduced:
        from histoaudit.flows.paper_outputs import exhibits_of, paper_outputs  # matplotlib takes a second to load

        paper_exhibits = [exhibits_of(study, each) for each in reproduced]
        items, drawn = paper_outputs(result, paper_exhibits, reproduced)
    if share:
        drawn |= shared_outputs(store, study, result, tables, exhibits, paper_exhibits)
    files |= {name: store.put(data, name.rpartition(".")[2]) for name, data in drawn.items()}
    files["report.html"] = store.put(render_report(result, exhibits, items).encode(), "html")
    files[AUDIT_FILE] = store.put(encode_json(result, indent=2), "json")
    files[ATLAS_FILE] = store.put_json(_atlas(plan_key, files, cohorts, audited))
    return store.put_json(RunRecord(plan=plan_key, files=files))


def _data(audited: list[Audited]) -> Iterator[TaskData]:
    for dataset in {id(each.dataset): each.dataset for each in audited}.values():
        models = [each.audit.model for each in audited if each.dataset is dataset]
        yield dataset.summary.model_copy(update={"models": models})


def _comparisons(audited: list[Audited]) -> list[Comparison]:
    """A model whose scores are not held out is compared with none."""
    by_task: dict[str, list[Contender]] = defaultdict(list)
    for each in audited:
        if each.audit.reason_code not in LEAKS:
            contender = Contender(model=each.audit.model, scores=each.scores_key, aggregate=each.predictor.aggregate)
            by_task[each.audit.task].append(contender)
    requests = [CompareModelsRequest(task=task, contenders=each) for task, each in by_task.items() if len(each) > 1]
    outcomes = fan_out("Comparing models", requests)
    return [current_session().store.get_json(each.manifest.objects["comparison"], Comparison) for each in outcomes]


def _atlas(plan_key: str, files: dict[str, str], cohorts: list[TiledCohort], audited: list[Audited]) -> Atlas:
    return Atlas(
        plan=plan_key,
        audit=files[AUDIT_FILE],
        scores=files["scores.parquet"],
        tilings=[{slide.row["slide"]: slide.key for slide in cohort.slides} for cohort in cohorts],
        audits=[
            AuditPlaces(
                tiling=[cohort is each.dataset.cohort for cohort in cohorts].index(True),
                models=list(map(_pinned, each.model_keys)),
                folds=[
                    FoldPatients(
                        seen=sorted({*fold.training, *fold.validation, *each.seen_patients}), tested=sorted(fold.test)
                    )
                    for fold in each.dataset.folds
                ],
            )
            for each in audited
        ],
    )


def _pinned(manifest: str) -> str:
    """A model that is trained anew, on other hardware, takes over its manifest. This copy stays with the audit."""
    store = current_session().store
    return store.put_json(store.get_json(manifest, Manifest))


def _scores(audited: Audited, level: str) -> pd.DataFrame:
    """A slide or patient with tiles of both classes has no label. An external one has no fold."""
    tiles = audited.scored
    if level == "tile":
        table = tiles[["patient", "slide", "x", "y", "score", "cohort", "fold", "label"]]
        table = table.join(tiles[["tile_score", "attention"]]) if audited.predictor.scores_bags else table
    else:
        facts = tiles.groupby(level).agg(cohort=("cohort", "first"), fold=("fold", "first"), label=("label", "mean"))
        pooled = slide_scores if level == "slide" else patient_scores
        table = pooled(tiles, how=audited.predictor.aggregate).join(facts, on=level)
    table = table.assign(
        fold=table["fold"].astype("Int32").mask(table["fold"] == EXTERNAL_FOLD),
        label=table["label"].astype(float).where(table["label"].astype(float).isin([0, 1])).astype("Int8"),
    )
    table.insert(0, "model", audited.audit.model)
    table.insert(0, "task", audited.audit.task)
    return table
