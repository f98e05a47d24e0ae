"""Replaces patient ids, slide names and paths with pseudonyms, for results that leave the hospital."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal, get_origin

import pandas as pd
from pydantic import BaseModel

from histoaudit.core.files import is_present
from histoaudit.core.provenance import InputDigest
from histoaudit.core.results import Exclusion, Result
from histoaudit.core.study_result import StudyResult
from histoaudit.study.spreadsheets import to_csv

if TYPE_CHECKING:
    from histoaudit.report.figures import Exhibits

SHARED_FOLDER = "shared"
LOOKUP_FILE = "shared_lookup.csv"  # the owner's way back; it lies outside the shared folder
PSEUDONYM_DIGITS = 16
ID_COLUMNS = ("patient", "slide")
CODE_FIELDS = ("reason_code", "status", "version")
SHORT = re.compile(r".{0,3}|\d{4}")  # as likely a grade, a count or a year
WORD = re.compile(r"[a-z]+")
TOKEN_START = re.compile(r"(?<![^\W_])\S")

KeyedHash = Callable[[str, str], str]  # of a kind and a value


def was_shared(out: Path) -> bool:
    """Then it is written again, so that an earlier verdict is never what gets sent."""
    return is_present(out / SHARED_FOLDER / "audit.json")


class Pseudonyms:
    """A name is always replaced where it stands as a patient, slide or file.

    In other text, that depends on how surely it is the name: one like 'S-0042' goes wherever it stands, a plain
    word only if it is quoted or is the whole text, and a short one only if it is a quoted slide or file.
    """

    def __init__(self, keyed_hash: KeyedHash, names: Mapping[str, Iterable[str]]) -> None:
        """`names` by kind: patient, slide and file."""
        self._hash = keyed_hash
        self._given = {(kind, name): self.of(kind, name) for kind in names for name in sorted({*names[kind]} - {""})}
        self._anywhere: dict[str, str] = {}
        self._whole: dict[str, str] = {}
        for (kind, name), pseudonym in self._given.items():
            if not SHORT.fullmatch(name):
                self._whole.setdefault(name, pseudonym)
            if kind != "patient" or not SHORT.fullmatch(name):
                self._anywhere.setdefault(f"'{_lowered(name)}'", f"'{pseudonym}'")
            path = PurePosixPath(name)
            for spelling in {"patient": [name], "slide": [name, path.name, path.stem], "file": [name, path.name]}[kind]:
                if not (SHORT.fullmatch(spelling) or WORD.fullmatch(spelling)):
                    self._anywhere.setdefault(_lowered(spelling), pseudonym)
        self._lengths = sorted(set(map(len, self._anywhere)), reverse=True)

    def of(self, kind: str, name: str) -> str:
        return f"{kind}-{self._hash(kind, name)[:PSEUDONYM_DIGITS]}"

    def lookup_table(self) -> bytes:
        rows = [(pseudonym, kind, name) for (kind, name), pseudonym in self._given.items()]
        return to_csv(pd.DataFrame(rows, columns=["pseudonym", "kind", "name"]))

    def text(self, text: str) -> str:
        if text in self._whole:
            return self._whole[text]
        parts, done = [], 0
        for start in (found.start() for found in TOKEN_START.finditer(text)):
            if start >= done and (length := self._name_length_at(text, start)):
                parts += [text[done:start], self._anywhere[_lowered(text[start : start + length])]]
                done = start + length
        return "".join([*parts, text[done:]])

    def scores(self, table: pd.DataFrame) -> pd.DataFrame:
        """Sorted by pseudonym, since the order of the rows would tell the order of the ids."""
        order = [name for name in ("task", "model", *ID_COLUMNS) if name in table]
        return self.table(table).sort_values(order, kind="stable", ignore_index=True)

    def table(self, table: pd.DataFrame) -> pd.DataFrame:
        shared = table.reset_index(drop=True)
        for column in table.select_dtypes(exclude=["number", "bool"]).columns:
            codes, values = pd.factorize(shared[column].astype(str))
            new = [self.of(column, value) if column in ID_COLUMNS else self.text(value) for value in values]
            shared[column] = pd.array(new, dtype="str").take(codes, allow_fill=True)
        return shared

    def exhibits(self, exhibits: Exhibits) -> Exhibits:
        return replace(exhibits, slides=[replace(each, name=self.of("slide", each.name)) for each in exhibits.slides])

    def result[ResultT: Result](self, result: ResultT) -> ResultT:
        """A file's SHA-256 tells whoever holds a copy which file it is, so those are keyed too."""
        shared: ResultT = self._throughout(result)
        changes: dict[str, Any] = {
            "shared": True,
            "plan_sha256": self._hash("sha256", result.plan_sha256),
            "inputs": sorted(map(self._input, result.inputs), key=lambda each: (each.kind, each.name)),
        }
        if isinstance(result, StudyResult) and isinstance(shared, StudyResult):
            changes["excluded_slides"] = sorted(map(self._exclusion, result.excluded_slides), key=lambda e: e.slide)
            changes["data"] = [
                new.model_copy(
                    update={"slides_without_labelled_tiles": self._slides(old.slides_without_labelled_tiles)}
                )
                for old, new in zip(result.data, shared.data, strict=True)
            ]
        return shared.model_copy(update=changes)

    def _name_length_at(self, text: str, start: int) -> int:
        for length in self._lengths:
            end = start + length
            if end <= len(text) and not text[end : end + 1].isalnum() and _lowered(text[start:end]) in self._anywhere:
                return length
        return 0

    def _throughout(self, value: Any) -> Any:
        """Every text of a record, so that a field that is added later is covered too."""
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            free = [
                name for name in fields if name not in CODE_FIELDS and get_origin(fields[name].annotation) != Literal
            ]
            return value.model_copy(update={name: self._throughout(getattr(value, name)) for name in free})
        if isinstance(value, list | tuple):
            return type(value)(map(self._throughout, value))
        if isinstance(value, dict):
            return {self._throughout(key): self._throughout(each) for key, each in value.items()}
        return self.text(value) if isinstance(value, str) else value

    def _slides(self, names: Collection[str]) -> list[str]:
        return sorted(self.of("slide", name) for name in names)

    def _input(self, digest: InputDigest) -> InputDigest:
        name = self.of("slide" if digest.kind == "slide" else "file", digest.name)
        return InputDigest(kind=digest.kind, name=name, sha256=self._hash("sha256", digest.sha256))

    def _exclusion(self, exclusion: Exclusion) -> Exclusion:
        """Its sentence may quote the slide's header or the files beside it."""
        code = exclusion.reason_code
        return Exclusion(slide=self.of("slide", exclusion.slide), reason_code=code, reason=code.replace("_", " "))


def _lowered(text: str) -> str:
    """Of the same length: the Turkish dotted capital is the one letter that would become two."""
    return text.replace("İ", "i").lower()
