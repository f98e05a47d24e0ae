"""Cohort rules: which slides a study or a task keeps, and how many each rule costs."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

import pandas as pd
from pydantic import BeforeValidator, Field, model_validator

from histoaudit.core.errors import InputError
from histoaudit.core.provenance import FilterStep
from histoaudit.core.schema import Schema, suggest
from histoaudit.study.cohort import users_column
from histoaudit.study.fields import Name, Names, as_list
from histoaudit.study.text import FLAGS, folded, is_unknown, listed


class Filter(Schema):
    column: Name
    keep: Names = ()
    exclude: Names = ()
    name: Name | None = None
    cohort: Name | None = None
    by: Literal["slide", "patient"] = "slide"

    @model_validator(mode="after")
    def _one_direction(self) -> Self:
        if bool(self.keep) == bool(self.exclude):
            raise ValueError("a filter needs either 'keep' or 'exclude'")
        return self

    def __str__(self) -> str:
        """Why it leaves a slide out."""
        verb = "is not" if self.keep else "is"
        return self.name or f"{self.column} {verb} {' or '.join(self.keep or self.exclude)}"


Filters = Annotated[tuple[Filter, ...], BeforeValidator(as_list), Field(max_length=100)]


def apply_filters(slides: pd.DataFrame, filters: Sequence[Filter]) -> tuple[pd.DataFrame, list[FilterStep]]:
    """`slides` has patient, cohort and the user's columns. Rules apply in order, so each slide is lost once."""
    left, steps = slides, []
    for rule in filters:
        cohorts = _cohorts_of(rule, slides)
        # Judged on all rows: a patient's second cancer may be recorded on a slide that an earlier rule took.
        rows = slides[slides["cohort"].isin(cohorts)]
        failing = matches(rows, rule.column, rule.keep or rule.exclude, must_occur=bool(rule.keep)) != bool(rule.keep)
        if rule.by == "patient":
            failing = failing.groupby(rows["patient"]).transform("any")
        before, left = left, left[~left.index.isin(rows.index[failing])]
        steps += [_step(str(rule), name, before, left) for name in cohorts]
    return left, steps


def matches(rows: pd.DataFrame, column: str, wanted: Sequence[str], must_occur: bool = False) -> pd.Series[bool]:
    """Which rows hold one of these values. A rule that could not match as it is typed is an error."""
    values = column_of(rows, column)
    if len(wanted) == 1 and folded(wanted[0]) in ("yes", "no", "true", "false"):
        return flags(values, column) == FLAGS[folded(wanted[0])]
    keys = values.map(folded)
    for value in wanted:
        if folded(value) not in set(keys) and (must_occur or suggest(folded(value), keys.unique(), "")):
            raise InputError(
                f"column '{column}' holds {listed(sorted(values.unique()))}, and not '{value}'. Name a value that it "
                "holds, or remove this one.",
                "unknown_value",
            )
    return keys.isin([folded(value) for value in wanted])


def flags(values: pd.Series[str], column: str) -> pd.Series[float]:
    """1 for yes, 0 for no and NaN for unknown."""
    parsed = values.map(lambda text: FLAGS.get(folded(text))).astype(float)
    if unclear := sorted(text for text in values[parsed.isna()].unique() if not is_unknown(text) or text == "-"):
        raise InputError(
            f"column '{column}' holds {listed(unclear)}. Write yes or no, or leave it empty.", "not_a_flag"
        )
    return parsed


def column_of(rows: pd.DataFrame, name: str) -> pd.Series[str]:
    if users_column(name) not in rows:
        known = [
            column.removeprefix(users_column("")) for column in rows.columns if column.startswith(users_column(""))
        ]
        raise InputError(f"the slide table has no column '{name}'; {suggest(name, known, 'add it')}", "missing_column")
    return rows[users_column(name)]


def _cohorts_of(rule: Filter, slides: pd.DataFrame) -> list[str]:
    known = sorted(slides["cohort"].unique())
    named = [name for name in known if rule.cohort is None or folded(name) == folded(rule.cohort)]
    if not named:
        raise InputError(f"there is no cohort '{rule.cohort}' (found {listed(known)}). Name one.", "unknown_cohort")
    return named


def _step(rule: str, cohort: str, before: pd.DataFrame, after: pd.DataFrame) -> FilterStep:
    had, has = (rows["patient"][rows["cohort"] == cohort] for rows in (before, after))
    return FilterStep(
        rule=rule,
        cohort=cohort,
        slides_lost=len(had) - len(has),
        patients_lost=had.nunique() - has.nunique(),
        slides_left=len(has),
        patients_left=has.nunique(),
    )
