"""Audits a table of scores, with no pixels, server or store."""

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.files import file_sha256, make_output_folder, write_atomically
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import INTERNAL, MEASURED_COLUMN, Aggregate, Audit, Claim, Result
from histoaudit.core.schema import validate
from histoaudit.core.settings import load_settings
from histoaudit.core.store import Store, digest_of, encode_json
from histoaudit.core.tables import encode_table
from histoaudit.report.sharing import ID_COLUMNS, LOOKUP_FILE, SHARED_FOLDER, KeyedHash, Pseudonyms, was_shared
from histoaudit.statistics.audit import audit
from histoaudit.statistics.evidence import Evidence
from histoaudit.statistics.units import unit_of
from histoaudit.study.barcodes import site_of
from histoaudit.study.joins import Clinical
from histoaudit.study.score_tables import Columns, ScoreTable, load_scores
from histoaudit.study.tables import Source, TableLike, as_source, open_table
from histoaudit.study.text import column_key
from histoaudit.study.training_patients import seen_in_training


def audit_scores(
    table: TableLike,
    *,
    patient: str,
    label: str,
    score: str,
    attributes: Sequence[str] = (),
    explains: Sequence[str] = (),
    positive: object = None,
    negative: object = None,
    slide: str | None = None,
    fold: str | None = None,
    cohort: str | None = None,
    region: str | None = None,
    region_truth: str | None = None,
    join: TableLike | None = None,
    join_on: str | None = None,
    external: TableLike | Sequence[TableLike] | Mapping[str, TableLike] = (),
    trained_on: TableLike | None = None,
    label_error: float = 0.0,
    lower_is_positive: bool = False,
    aggregate: Aggregate = "median",
    threshold: float | None = None,
    thresholds: Mapping[str, float] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    share: bool | KeyedHash = False,
) -> Audit:
    """Audit scores of patients, slides, regions or tiles. docs/scores.md explains each argument.

    With `out`, the report, audit.json and scores.parquet are written to that folder. With `share`, they are also
    written to `out`/shared with pseudonyms: by the store's keyed hash, or by the one given.
    """
    if share and out is None:
        raise InputError("A report for sharing needs a folder. Name one with 'out'.", "invalid_value")
    attributes, explains = ([names] if isinstance(names, str) else list(names) for names in (attributes, explains))
    if len({column_key(name) for name in attributes + explains}) < len(attributes + explains):
        raise InputError("Name each column once, as either an attribute or an explanation.", "invalid_value")
    if bool(region) != bool(region_truth):
        raise InputError(
            "Region truth needs a region column, so that each region counts once. Name both, or neither.",
            "invalid_value",
        )
    columns = Columns(patient, label, score, slide, fold, cohort, region, region_truth, attributes + explains)
    files = [
        Path(each)
        for each in (table, join, trained_on, *_externals(external).values())
        if isinstance(each, str | os.PathLike)
    ]
    if out is not None:
        protect_inputs(Path(out), files)
    clinical = None if join is None else Clinical(as_source(join), join_on or patient, columns.joinable)
    named = [None if value is None else str(value) for value in (positive, negative)]
    loaded = load_scores(as_source(table), _externals(external), clinical, columns, *named)
    sign = -1 if lower_is_positive else 1
    declared: dict[str, Any] = {
        "task": label,
        "model": score,
        "positive": loaded.classes[0],
        "negative": loaded.classes[1],
        "attributes": attributes,
        "explains": explains,
        "region_truth": region_truth or "",
        "region_truth_is_independent": bool(region_truth) and unit_of(loaded.scores) == "patient",
        "label_error": label_error,
        "aggregate": aggregate,
        "threshold": None if threshold is None else sign * threshold,
        "thresholds": thresholds or {},
        "seed": seed,
    }
    claim = validate(Claim, declared, "The options")
    evidence = Evidence(
        loaded.scores.assign(score=-loaded.scores["score"]) if lower_is_positive else loaded.scores,
        slides=None if "site" in map(column_key, attributes + explains) else _sites(loaded),
        missing_patients=loaded.missing_patients,
        missing_row_shares=loaded.missing_row_shares,
        trained_on_patients=_overlap(loaded, trained_on, patient),
    )
    found = audit(claim, evidence)
    notes = [*loaded.notes, *found.notes]
    if lower_is_positive:
        notes.insert(0, "As declared, a lower score means the positive class.")
    found = found.model_copy(update={"notes": notes, "threshold": threshold})
    if out is not None:
        result = _result(claim, found, lower_is_positive, files)
        scores = loaded.scores.drop(columns="region", errors="ignore").astype({"label": "int8"})
        _write(Path(out), result, scores)
        if share or was_shared(Path(out)):
            named_by_file = [] if isinstance(external, Mapping) else _externals(external).items()
            cohorts = [name for name, source in named_by_file if isinstance(source, Path)]
            _write_shared(Path(out), result, scores, cohorts, share if callable(share) else _keyed_hash(Path(out)))
    return found


def _externals(given: TableLike | Sequence[TableLike] | Mapping[str, TableLike]) -> dict[str, Source]:
    """Each is named by its key or its file."""
    if isinstance(given, str | os.PathLike | pd.DataFrame):
        given = [given]
    pairs = (
        list(given.items())
        if isinstance(given, Mapping)
        else [
            (f"external {i}" if isinstance(each, pd.DataFrame) else Path(each).stem, each)
            for i, each in enumerate(given, start=1)
        ]
    )
    if len({INTERNAL, *(name for name, _ in pairs)}) <= len(pairs):
        raise InputError(f"External tables need different file names, and none called '{INTERNAL}'.", "invalid_value")
    return {name: as_source(each) for name, each in pairs}


def protect_inputs(out: Path, inputs: Sequence[Path]) -> None:
    for written in (out / "scores.parquet", out / SHARED_FOLDER / "scores.parquet"):
        if any(each.resolve() == written.resolve() for each in inputs):
            raise InputError(
                f"{written}: is an input, and would be overwritten. Choose another output folder.", "bad_output"
            )


def _sites(loaded: ScoreTable) -> pd.DataFrame | None:
    """TCGA barcodes give the site away, so it is measured even when nobody declared it."""
    slides = (
        loaded.scores.groupby(["slide", "patient"]).size().reset_index(name="rows")[["slide", "patient"]].astype(str)
    )
    sites = slides["patient"].map(site_of)
    return slides.assign(**{f"{MEASURED_COLUMN}site": sites}) if sites.any() else None


def _overlap(loaded: ScoreTable, trained_on: TableLike | None, patient: str) -> int | None:
    """With several folds, each internal patient trained the other folds' models, so only external ones can overlap."""
    scores = loaded.scores
    internal = scores["cohort"] == INTERNAL
    cross_validated = scores["fold"][internal].nunique() > 1
    if trained_on is None:
        return 0 if cross_validated else None
    table = open_table(as_source(trained_on), "table of training patients", [patient])
    if cross_validated:
        loaded.notes.append(
            "Internal patients were taken as held out by their folds, and not sought among the training patients."
        )
    held_out = scores["patient"][~internal] if cross_validated else scores["patient"]
    return len(seen_in_training(table, patient, held_out.unique()))


def _result(claim: Claim, found: Audit, lower_is_positive: bool, files: Sequence[Path]) -> Result:
    plan = digest_of({**claim.model_dump(mode="json"), "lower_is_positive": lower_is_positive})
    inputs = [InputDigest(kind="table", name=file.name, sha256=file_sha256(file)) for file in files]
    return Result(version=version("histoaudit"), plan_sha256=plan, inputs=inputs, seed=claim.seed, audits=[found])


def _write(out: Path, result: Result, scores: pd.DataFrame) -> None:
    from histoaudit.report.page import render_report

    make_output_folder(out)
    write_atomically(out / "scores.parquet", encode_table(scores, "scores"))
    write_atomically(out / "report.html", render_report(result).encode())
    write_atomically(out / "audit.json", encode_json(result, indent=2))


def _keyed_hash(out: Path) -> KeyedHash:
    settings = load_settings()
    return Store.open(settings.model_copy(update={"store": settings.store or str(out / "store")})).pseudonym


def _write_shared(out: Path, result: Result, scores: pd.DataFrame, cohorts: list[str], keyed_hash: KeyedHash) -> None:
    """`cohorts` are those that are named after their files."""
    known = {kind: list(map(str, scores[kind].unique())) for kind in ID_COLUMNS}
    names = Pseudonyms(keyed_hash, known | {"file": [*cohorts, *(each.name for each in result.inputs)]})
    _write(out / SHARED_FOLDER, names.result(result), names.scores(scores))
    write_atomically(out / LOOKUP_FILE, names.lookup_table())
