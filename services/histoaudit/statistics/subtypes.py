"""The paper's regressions: the mutation on the subtypes that are present, and the model's logit on them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtr

from histoaudit.core.associations import Regression, RowLevel, Term
from histoaudit.core.results import Interval
from histoaudit.statistics.jackknife import ALPHA, Codes, Values, t_quantile
from histoaudit.statistics.regression import Fit, fit_linear, fit_logistic
from histoaudit.study.text import folded, is_unknown, listed

SUBTYPES = ("acinar", "lepidic", "solid", "papillary", "micropapillary", "mucinous")
FIRTH_NOTE = "A subtype occurs with one class only (separation), so Firth's method replaces maximum likelihood."


def presence_flags(values: pd.Series, names: Sequence[str] = SUBTYPES) -> pd.DataFrame:
    """1 where a cell names the subtype, as in "acinar; solid" or "Solid predominant". NaN for an unknown cell."""
    patterns = [re.compile(rf"(?<!\bno )(?<!\bnon )\b{re.escape(_words(name))}\b") for name in names]
    codes, cells = pd.factorize(values.astype(str).fillna(""))
    flags = [[np.nan if is_unknown(cell) else bool(each.search(_words(cell))) for each in patterns] for cell in cells]
    return pd.DataFrame(np.array(flags, float).reshape(-1, len(names))[codes], values.index, list(names))


def mutation_on_subtypes(
    flags: pd.DataFrame, positive: pd.Series, patients: pd.Series, level: RowLevel = "slide"
) -> Regression:
    """A logistic model of the positive class on all the flags at once."""
    return _regress(flags, positive, patients, None, fit_logistic, outcome="mutation", level=level)


def score_on_subtypes(
    flags: pd.DataFrame,
    scores: pd.Series,
    patients: pd.Series,
    positive: pd.Series | None = None,
    level: RowLevel = "slide",
) -> Regression:
    """A linear model of the logits on the flags and, if it is given, on the label.

    Without the label, as in the paper, an honest model shows an effect of any subtype that goes with the label.
    """
    outcome = "score" if positive is None else "score_given_label"
    return _regress(flags, scores, patients, positive, fit_linear, outcome=outcome, level=level)


def _words(text: str) -> str:
    return re.sub(r"[\s_\u2010-\u2015-]+", " ", folded(text)).replace("micro papillary", "micropapillary")


def _regress(
    flags: pd.DataFrame,
    values: pd.Series,
    patients: pd.Series,
    label: pd.Series | None,
    fit: Callable[[Values, Values], Fit],
    **facts: Any,
) -> Regression:
    known = flags.notna().all(axis=1).to_numpy()
    flags, outcome = flags[known].astype(float), values.to_numpy(float)[known]
    codes, names = pd.factorize(patients[known])
    facts |= {"rows": len(outcome), "patients": len(names)}
    notes = [] if known.all() else [f"Rows without a subtype, left out: {np.count_nonzero(~known)}."]
    if len(np.unique(outcome)) < 2:
        return Regression(**facts, method=None, terms=[], notes=[*notes, "Not estimable: the outcome does not vary."])
    fixed = [np.ones(len(outcome))]
    if label is not None and label[known].nunique() > 1:
        fixed.append(label.to_numpy(float)[known])
    kept = _estimable(flags, fixed)
    notes += _left_out(flags, kept)
    design = np.column_stack([flags[kept].to_numpy(), *fixed])
    if not kept or len(names) <= design.shape[1]:
        cause = "there are too few patients" if kept else "no subtype varies by itself"
        return Regression(**facts, method=None, terms=[], notes=[*notes, f"Not estimable: {cause}."])
    fitted = fit(design, outcome)
    if not (fitted.standard_errors > 1e-9 * outcome.std()).all():
        return Regression(**facts, method=None, terms=[], notes=[*notes, "Not estimable: the fit leaves no error."])
    errors = fitted.errors_by_patient(codes)
    terms = [_term(flags[name], fitted, place, errors[place], codes, len(kept)) for place, name in enumerate(kept)]
    if fitted.method == "firth":
        notes.append(FIRTH_NOTE)
    return Regression(**facts, method=fitted.method, terms=terms, notes=notes)


def _estimable(flags: pd.DataFrame, fixed: list[Values]) -> list[str]:
    """Rarest first, so that where each row has exactly one subtype, the commonest is the reference."""
    columns, kept = list(fixed), set()
    for name in flags.sum().sort_values(kind="stable").index:
        if np.linalg.matrix_rank(np.column_stack([*columns, flags[name]])) > len(columns):
            columns.append(flags[name].to_numpy())
            kept.add(name)
    return [name for name in flags.columns if name in kept]


def _left_out(flags: pd.DataFrame, kept: list[str]) -> list[str]:
    others = flags.drop(columns=kept)
    constant = others.nunique() == 1
    groups = {
        "In every row or in none, so not fitted": others.columns[constant],
        "The reference, since the other terms determine it": others.columns[~constant],
    }
    return [f"{what}: {listed(names)}." for what, names in groups.items() if len(names)]


def _term(flag: pd.Series, fit: Fit, place: int, patient_error: float, patients: Codes, tests: int) -> Term:
    value, error = fit.coefficients[place], fit.standard_errors[place]
    tail = float(ndtr(-abs(value / error)))
    # A subtype is known only as well as the smaller group of patients, with it or without it, allows.
    count = min(len(np.unique(patients[flag.to_numpy() == side])) for side in (0, 1))
    count = min(2 * count, patients.max() + 2 - fit.design.shape[1]) if count > 1 else 1
    margin = t_quantile(count, ALPHA / 2) * patient_error
    has_error = not np.isnan(margin)
    return Term(
        subtype=str(flag.name),
        rows_with=int(flag.sum()),
        coefficient=value,
        standard_error=error,
        z=value / error,
        p_one_sided=tail,
        p_two_sided=2 * tail,
        by_patient=Interval(value=value, low=value - margin, high=value + margin) if has_error else None,
        p_corrected=min(1.0, 2 * tests * stdtr(count - 1, -abs(value) / patient_error)) if has_error else None,
    )
