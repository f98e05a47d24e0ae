"""The folder `shared`: a study's results with pseudonyms in place of its patients, slides and files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from histoaudit.core.paper import PAPER_FOLDER
from histoaudit.core.recipes import RANDOM_WEIGHTS
from histoaudit.core.store import Store, encode_json
from histoaudit.core.study_result import StudyResult
from histoaudit.core.tables import encode_table
from histoaudit.report.display_items import DisplayItem
from histoaudit.report.figures import Exhibits
from histoaudit.report.page import render_report
from histoaudit.report.sharing import ID_COLUMNS, LOOKUP_FILE, SHARED_FOLDER, Pseudonyms
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import BagSpec
from histoaudit.study.text import column_key

if TYPE_CHECKING:
    from histoaudit.report.paper_figures import PaperExhibits


def shared_outputs(
    store: Store,
    study: Study,
    result: StudyResult,
    tables: Mapping[str, pd.DataFrame],
    exhibits: Sequence[Exhibits],
    paper_exhibits: Sequence[PaperExhibits],
) -> dict[str, bytes]:
    """The files by their paths. Pages and figures are drawn anew, from results that hold no name."""
    known = {kind: [*study.slides[kind], *_named_by_filters(study, kind)] for kind in ID_COLUMNS}
    names = Pseudonyms(store.pseudonym, known | {"file": list(_files(study, result))})
    shared = names.result(result)
    items = _paper_items(names, shared, paper_exhibits) if paper_exhibits else []
    files = {
        "report.html": render_report(shared, list(map(names.exhibits, exhibits)), items).encode(),
        "audit.json": encode_json(shared, indent=2),
        **{name: encode_table(names.scores(table), "scores") for name, table in tables.items()},
        **{f"{PAPER_FOLDER}/{name}": data for item in items for name, data in item.files().items()},
    }
    return {f"{SHARED_FOLDER}/{name}": data for name, data in files.items()} | {LOOKUP_FILE: names.lookup_table()}


def _named_by_filters(study: Study, column: str) -> Iterator[str]:
    """A rule that leaves out a patient by id is quoted, though the patient is no longer in the study."""
    for rule in (*study.spec.filters, *(each for task in study.spec.tasks.values() for each in task.filters)):
        if column_key(rule.column) == column:
            yield from rule.keep or rule.exclude


def _files(study: Study, result: StudyResult) -> Iterator[str]:
    encoders = [str(model.encoder) for model in study.spec.models if isinstance(model, BagSpec) and model.encoder]
    starts = {fold.started_from for fold in result.models} - {"imagenet", RANDOM_WEIGHTS}
    inputs = [each.name for each in result.inputs if each.kind != "slide"]
    own_names = {model.name for model in study.spec.models}  # an encoder's folder is often called as its model is
    return (name for name in (*inputs, *encoders, *starts) if name not in own_names)


def _paper_items(names: Pseudonyms, shared: StudyResult, exhibits: Sequence[PaperExhibits]) -> list[DisplayItem]:
    from histoaudit.report.paper_items import display_items  # matplotlib takes a second to load

    def renamed(shown: PaperExhibits) -> PaperExhibits:
        slides = [
            replace(each, name=names.of("slide", each.name), cohort=names.text(each.cohort)) for each in shown.slides
        ]
        return replace(shown, slides=slides, tile_facts=names.table(shown.tile_facts))

    return display_items(shared, list(map(renamed, exhibits)))
