"""Gathers everything that is wrong with a study, so that it can be put right in one go."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.preflight import Problem

MAX_PROBLEMS_IN_AN_ERROR = 20


class RowsError(InputError):
    """The same fault on some lines of a table. Without those, the rest may be read."""

    def __init__(self, source: Path | str, messages: Mapping[int, str], reason: str) -> None:
        self.lines = list(messages)
        self.messages = [f"{source}, line {line}: {message}" for line, message in messages.items()]
        others = f" {len(messages) - 1} more lines are like it." if len(messages) > 1 else ""
        super().__init__(self.messages[0] + others, reason)


@dataclass
class Problems:
    found: list[Problem] = field(default_factory=list)

    def add(self, message: str, reason: str) -> None:
        self.found.append(Problem(message=message, reason_code=reason))

    def add_error(self, error: InputError) -> None:
        for message in error.messages if isinstance(error, RowsError) else [str(error)]:
            self.add(message, error.reason)

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Goes on after the block if it raises an InputError."""
        try:
            yield
        except InputError as error:
            self.add_error(error)

    def raise_any(self) -> None:
        if self.found:
            messages = list(dict.fromkeys(each.message for each in self.found))
            more = len(messages) - MAX_PROBLEMS_IN_AN_ERROR
            rest = [f"{more} more problems follow; 'histoaudit check' lists them all."] if more > 0 else []
            raise InputError("\n".join(messages[:MAX_PROBLEMS_IN_AN_ERROR] + rest), self.found[0].reason_code)
