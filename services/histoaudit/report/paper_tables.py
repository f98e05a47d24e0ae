"""The paper's tables, from one task's results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from histoaudit.core.paper import BOOTSTRAPS, Bootstrapped, PaperMetrics, PaperTask
from histoaudit.core.provenance import FilterStep
from histoaudit.core.results import INTERNAL, Audit
from histoaudit.core.study_result import StudyResult
from histoaudit.report.display_items import network_name

METRICS = {
    "weighted_accuracy": "Weighted accuracy",
    "auroc": "AUROC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
ARMS = {
    "unmasked": "Unmasked",
    "masked": "Masked",
    "permuted": "Permuted masks",
    "cost": "Unmasked less masked",
    "cost_beyond_control": "Permuted less masked",
}
COHORTS = {INTERNAL: "held out", "external": "in external cohorts", "all": "held out and in external cohorts"}
REGRESSIONS = {"mutation": "Label", "score": "Logit", "score_given_label": "Logit, given the label"}
REGION_SCORES = {False: "So is a region's.", True: "A region is scored in one pass, over its tiles laid side by side."}
INTERVALS = (
    f"95% intervals from {BOOTSTRAPS:,} resamples of rows taken as independent, as in the paper. For tiles and "
    "regions they are too narrow."
)
BOOTSTRAP = f"Brackets are {INTERVALS} One-sided, against chance: * p < 0.05, ** p < 0.01."


class Tabled(NamedTuple):
    title: str
    caption: str
    data: pd.DataFrame
    cells: pd.DataFrame


def metric_rows(task: PaperTask, wanted: Callable[[PaperMetrics], bool]) -> pd.DataFrame:
    """With both classes the paper gives weighted accuracy and AUROC; with one, its rate alone."""
    return pd.DataFrame(
        {
            "model": each.model,
            **row.model_dump(include={"cohort", "test_set", "level", "count", "positives", "patients"}),
            "metric": name,
            **_spread(estimate),
        }
        for each in task.reproductions
        for row in filter(wanted, each.metrics)
        for name in (list(METRICS)[:2] if row.auroc else METRICS)
        if (estimate := getattr(row, name))
    )


def performance(task: PaperTask, cohorts: str) -> Tabled | None:
    """`cohorts` is internal, external or all."""
    data = metric_rows(task, lambda row: cohorts == "all" or (row.cohort == INTERNAL) == (cohorts == INTERNAL))
    if data.empty:
        return None
    claim = task.claim
    headings: dict[str, Sequence[str] | pd.Series] = {
        "Cohort": data["cohort"] + data["test_set"].map(lambda name: name and f", {name}"),
        "Over": [
            f"{n:,} {level}s, {patients} patients"
            for n, level, patients in data[["count", "level", "patients"]].to_numpy()
        ],
        "Metric": data["metric"].map(METRICS),
    }
    notes = []
    if "sensitivity" in set(data["metric"]):
        notes.append(f"Sensitivity is for {claim.positive}; a cohort of one class has no AUROC.")
    if claim.role != "detection":
        notes.append("A slide's score is the median of its tiles'.")
    if "region" in set(data["level"]):
        notes.append(REGION_SCORES[task.regions_in_one_pass])
    notes += [*_falls(task, cohorts), BOOTSTRAP]
    title = f"Telling {claim.positive} from {claim.negative}, {COHORTS[cohorts]}"
    return Tabled(title, " ".join(notes), data.drop(columns="text"), _by_network(data, headings))


def _falls(task: PaperTask, cohorts: str) -> Iterator[str]:
    falls = {each.model: each.regions_against_slides for each in task.reproductions}
    tested = [f"{network_name(model)} {fall.difference}" for model, fall in falls.items() if fall]
    if tested and cohorts == INTERNAL:
        yield f"AUROC on slides less AUROC on regions, against 0: {'; '.join(tested)}."


def agreement(task: PaperTask) -> Tabled | None:
    found = [(each, pair) for each in task.agreement for pair in each.pairs]
    if not found:
        return None
    data = pd.json_normalize(
        [{"cohort": each.cohort, "level": each.level, **pair.model_dump()} for each, pair in found], sep="_"
    )
    cells = pd.DataFrame(
        {
            "Cohort": each.cohort,
            "Networks": f"{network_name(pair.first)} and {network_name(pair.second)}",
            "Over": f"{pair.rows:,} {each.level}s",
            "Pearson's r": str(pair.r or "not estimable"),
            "p": _p(pair.p),
        }
        for each, pair in found
    )
    caption = (
        "Correlation of the logits, with a 95% interval over patients. p is from shuffling patients' mean scores. "
        "Networks that share a shortcut agree too."
    )
    return Tabled("Agreement between the networks", caption, data, cells)


def masking(task: PaperTask) -> Tabled | None:
    data = pd.DataFrame(
        {"model": each.model, "nuclei": row.nuclei, "tiles": row.tiles, "arm": arm, **_spread(getattr(row, arm))}
        for each in task.reproductions
        for row in each.masking
        for arm in ARMS
    )
    if data.empty:
        return None
    cells = _by_network(data, {"Masked": data["nuclei"], "Weighted accuracy": data["arm"].map(ARMS)})
    caption = (
        f"On {data['tiles'].max():,} sampled held-out tiles, with the first layer's activities zeroed under the mask. "
        f"A permuted mask is another tile's. Differences are tested against 0. {BOOTSTRAP}"
    )
    return Tabled("Accuracy with nuclei masked", caption, data.drop(columns="text"), cells)


def overlap(audits: Sequence[Audit]) -> Tabled | None:
    data = pd.DataFrame(
        {
            "model": audit.model,
            "nuclei": f"{row.nucleus_type or 'All'} {audit.nuclei.subject}",
            "measure": measure,
            **estimate.model_dump(),
            "text": str(estimate),
        }
        for audit in audits
        if audit.nuclei
        for row in audit.nuclei.overlap
        for measure, estimate in [("score", row.score), *(("area", b.score) for b in row.baselines if b.kind == "area")]
    )
    if data.empty:
        return None
    shares = data["measure"].map({"score": "salient pixels", "area": "all pixels"})
    caption = (
        "The share of salient pixels that lie in each type, which the paper calls an IoU, and the share of all pixels "
        "that do, which a map that ignored them would score. Brackets are 95% intervals over patients."
    )
    cells = _by_network(data, {"In": data["nuclei"], "Share of": shares})
    return Tabled("Nuclei-gradient scores", caption, data.drop(columns="text"), cells)


def subtypes(task: PaperTask) -> Tabled | None:
    fits = [("", fit) for fit in task.mutation_on_subtypes]
    fits += [(each.model, fit) for each in task.reproductions for fit in each.score_on_subtypes]
    terms = [(model, fit, term) for model, fit in fits for term in fit.terms]
    if not terms:
        return None
    data = pd.json_normalize(
        [
            {"model": model, **fit.model_dump(exclude={"terms", "notes"}), **term.model_dump()}
            for model, fit, term in terms
        ],
        sep="_",
    )
    shown = [(model, fit) for model, fit in fits if model in ("", task.featured_model)]
    cells = pd.DataFrame(
        {
            "Outcome": REGRESSIONS[fit.outcome],
            "Over": f"{fit.rows} {fit.level}s",
            "Subtype": term.subtype,
            "Coefficient": f"{term.coefficient:.2f}",
            "z": f"{term.z:.2f}",
            "p, one-sided": _p(term.p_one_sided),
            "p, by patient and corrected": _p(term.p_corrected),
        }
        for _, fit in shown
        for term in fit.terms
    )
    notes = [f"{REGRESSIONS[fit.outcome]} over {fit.level}s: {note}" for _, fit in shown for note in fit.notes]
    caption = (
        f"Logistic models of {task.claim.positive}, and linear models of the logit of "
        f"{network_name(task.featured_model)}, "
        "on the subtypes that are present. The one-sided p is the paper's. An honest model's logit also goes with any "
        "subtype that goes with the label, but not once the label is given."
    )
    return Tabled("Subtypes, the label and the model's score", " ".join([caption, *notes]), data, cells)


def cohort(result: StudyResult) -> Tabled | None:
    steps = [("all", step) for step in result.filters] + [
        (each.task, step) for each in result.data for step in each.filters
    ]
    if not steps:
        return None
    data = pd.DataFrame({"task": task, **step.model_dump()} for task, step in steps)
    names = [
        "Task",
        "Left out for",
        *(name.replace("_", " ").capitalize() for name in list(FilterStep.model_fields)[1:]),
    ]
    caption = "Rules apply in order, those for all tasks first. A patient is lost with their last slide."
    return Tabled("Cohort rules", caption, data, data.set_axis(names, axis=1))


def _spread(estimate: Bootstrapped) -> dict[str, Any]:
    return {**estimate.model_dump(), "stars": estimate.stars, "text": str(estimate)}


def _by_network(data: pd.DataFrame, headings: dict[str, Sequence[str] | pd.Series]) -> pd.DataFrame:
    """A column for each network, in the order of the rows."""
    rows = data.assign(**{name: list(values) for name, values in headings.items()})
    columns = {
        network_name(str(model)): part.set_index(list(headings))["text"]
        for model, part in rows.groupby("model", sort=False)
    }
    return pd.concat(columns, axis=1, sort=False).fillna("").reset_index()


def _p(value: float | None) -> str:
    return "" if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"
