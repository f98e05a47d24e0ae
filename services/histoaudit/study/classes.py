"""Which values of a label are the positive class, which the negative, and which neither."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from histoaudit.core.errors import InputError
from histoaudit.study.text import FLAGS, folded, is_unknown, listed, number

POSITIVE, NEGATIVE, UNLABELLED, OUT_OF_SCOPE = 1, 0, -1, -2
MAX_CLASSES = 20
OBVIOUS_POSITIVES = {frozenset({"0", "1"}): "1", frozenset({"false", "true"}): "true"}
WILD_TYPE = {"negative", "wt", "wild type", "wild-type", "wildtype"}
WORDS_FOR_YES = {word for word, flag in FLAGS.items() if flag} | {"positive", "pos"}
WORD_BREAK = re.compile(r"(?<=[^\W\d])[\s_\u2010-\u2014-](?=\w)|(?<=\w)[\s_\u2010-\u2014-](?=[^\W\d])")
NOT_A_CLASS = (
    "Survival and regression labels cannot be audited; give a label with classes, such as alive at five years."
)


@dataclass(frozen=True)
class Classes:
    """Without `negative`, the positive class goes against every other known value."""

    positive: str
    negative: str | None = None

    def of(self, value: str) -> int:
        key = folded(value)
        if key == folded(self.positive):
            return POSITIVE
        if self.negative:
            return NEGATIVE if key == folded(self.negative) else UNLABELLED
        return UNLABELLED if is_unknown(value) and (self.positive, key) != ("+", "-") else NEGATIVE

    def negative_name(self, values: Iterable[str]) -> str:
        return self.negative or " or ".join(distinct(value for value in values if self.of(value) == NEGATIVE))

    def require_both(self, values: Iterable[str], column: str) -> None:
        """`values` are those of the internal cohort."""
        values = sorted(set(values))
        for code, wanted in ((POSITIVE, self.positive), (NEGATIVE, self.negative or "a second class")):
            if code not in map(self.of, values):
                raise InputError(
                    f"the internal cohort has one class only, or none: {column} holds {listed(values)} there, "
                    f"and not {wanted}. An audit needs both classes.",
                    "one_class",
                )


def truth_classes(classes: Classes, truths: Iterable[str], labels: Iterable[str], column: str) -> Classes:
    """A region without the positive class is negative, so a word such as "failed" must not pass for a class."""
    truths, against_rest = list(truths), Classes(classes.positive)
    against_rest.require_both(truths, column)
    others = distinct(value for value in truths if against_rest.of(value) == NEGATIVE)
    known = {folded(value) for value in labels} | WILD_TYPE | {folded(classes.negative or "")}
    if len(others) > 1 and (unclear := [value for value in others if folded(value) not in known]):
        raise InputError(
            f"{column} holds {listed(unclear)}, which the label does not. Write 'negative' for a region without "
            f"{classes.positive}, and leave the cell empty if its assay failed.",
            "ambiguous_truth",
        )
    return against_rest


def distinct(values: Iterable[str]) -> list[str]:
    return sorted({folded(value): value for value in sorted(set(values), reverse=True)}.values())


def choose_classes(values: Iterable[str], positive: str | None, negative: str | None, column: str) -> list[Classes]:
    """One pair of classes or, for a label of several classes with none named, each against the rest."""
    known = distinct(value for value in set(values) if not is_unknown(value))
    fractions = any(not parsed.is_integer() for value in known if (parsed := number(value)) is not None)
    if not (positive and negative) and (len(known) > MAX_CLASSES or (fractions and len(known) > 2)):
        raise InputError(
            f"{column} holds {len(known)} different values, such as {listed(known[:3])}. {NOT_A_CLASS}", "not_a_class"
        )
    keys = set(map(folded, known))
    positive = positive or next((name for pair, name in OBVIOUS_POSITIVES.items() if keys <= pair), None)
    if positive and folded(positive) == folded(negative or ""):
        raise InputError(f"the positive and the negative class of {column} must differ.", "invalid_value")
    if not positive and (len(known) <= 2 or negative):
        raise InputError(f"{column} holds {listed(known)}. Say which is 'positive'.", "no_positive")
    chosen = [Classes(name, negative) for name in ([positive] if positive else known)]
    for classes in chosen:
        _require_one_spelling(classes, known, column)
    return chosen


def _require_one_spelling(classes: Classes, values: Iterable[str], column: str) -> None:
    """Against the rest, another spelling of the positive class would be a negative."""
    others = [value for value in values if not classes.negative and classes.of(value) == NEGATIVE]
    if alike := [value for value in others if _meaning(value) == _meaning(classes.positive)]:
        raise InputError(
            f"{column} holds {listed(alike)}, which may be another spelling of '{classes.positive}'. Spell each class "
            "one way or, if they do differ, name 'positive' and 'negative'.",
            "ambiguous_class",
        )


def _meaning(value: str) -> str:
    """Equal for K-RAS and KRAS, for tumour and tumor, and for Y and yes."""
    return "yes" if (key := folded(value)) in WORDS_FOR_YES else WORD_BREAK.sub("", key).replace("our", "or")
