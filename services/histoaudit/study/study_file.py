"""Reads a study file, and the model cards that it names."""

from collections.abc import Hashable
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import yaml

from histoaudit.core.errors import InputError
from histoaudit.core.files import open_text
from histoaudit.core.model_card import FORMS_THAT_ARE_CODE
from histoaudit.core.schema import validate
from histoaudit.study.cohort import locate
from histoaudit.study.fields import as_list
from histoaudit.study.model_specs import NOBODY, form_of_file
from histoaudit.study.spec import StudySpec
from histoaudit.study.text import folded, is_unknown

MAX_STUDY_BYTES = 256 << 10
MAX_NESTING = 20
MAX_ALIASES = 200
FILES_IN_A_CARD = ("file", "weights", "closed", "trained_on", "scores", "reference")


class _TextLoader(yaml.SafeLoader):
    """Scalars stay text, so that a class called `no` or `007` is not turned into False or 7."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_study_file(path: Path) -> StudySpec:
    document = _read_yaml(path)
    if isinstance(document, dict) and "models" in document:
        document["models"] = [_with_card(entry, path) for entry in as_list(document["models"])]
    return validate(StudySpec, document, str(path))


def cards_named_in(path: Path) -> list[str]:
    document = _read_yaml(path)
    models = as_list(document.get("models") or []) if isinstance(document, dict) else []
    return [entry["card"] for entry in models if isinstance(entry, dict) and isinstance(entry.get("card"), str)]


def _with_card(entry: Any, study_path: Path) -> Any:
    """The study's own keys win over the card's."""
    if not isinstance(entry, dict) or not isinstance(typed := entry.get("card"), str):
        return entry
    if not isinstance(card := _read_yaml(path := locate(typed, study_path)), dict):
        raise InputError(f"{path}: is not a model card. Write 'key: value' pairs.", "invalid_value")
    card = {key: value for key, value in card.items() if key not in entry}
    if key := _key_of_code(card):
        raise InputError(
            f"{path}: its '{key}' names a program, which only the study file may do. If you trust the model's author, "
            f"write '{key}' there too; otherwise ask for ONNX.",
            "untrusted_code",
        )
    folder = PurePosixPath(typed.replace("\\", "/")).parent
    for key in FILES_IN_A_CARD:
        is_file = isinstance(value := card.get(key), str) and "://" not in value and not value.startswith("~")
        if is_file and not (key == "trained_on" and (folded(card[key]) == NOBODY or is_unknown(card[key]))):
            card[key] = str(folder / card[key].replace("\\", "/"))
    return card | {key: value for key, value in entry.items() if key != "card"}


def _key_of_code(card: dict[Any, Any]) -> str | None:
    """A card may come from a stranger, and its reader must see in their own file whatever will run."""
    if card.get("factory"):
        return "factory"
    if card.get("file") and form_of_file(str(card["file"])) in FORMS_THAT_ARE_CODE:
        return "file"
    return "head" if isinstance(head := card.get("head"), dict) and _key_of_code(head) else None


def _read_yaml(path: Path) -> Any:
    with open_text(path, MAX_STUDY_BYTES) as file:
        text = file.read()
    try:
        _check_limits(text)
        return yaml.load(text, _TextLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or "holds a character that YAML forbids"
        raise InputError(f"{where}: {problem}. Correct the YAML; indent with spaces.", "bad_yaml") from None


def _check_limits(text: str) -> None:
    """An alias inside an anchored block could multiply a small file into a huge one."""
    anchored: list[bool] = []
    aliases = 0
    for event in yaml.parse(text, _TextLoader):
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            anchored.append(event.anchor is not None)
            problem = f"is nested over {MAX_NESTING} deep" if len(anchored) > MAX_NESTING else None
        elif isinstance(event, yaml.CollectionEndEvent):
            anchored.pop()
        elif isinstance(event, yaml.AliasEvent):
            aliases += 1
            if any(anchored) or aliases > MAX_ALIASES:
                problem = f"has an alias inside an anchor, or over {MAX_ALIASES} aliases"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
