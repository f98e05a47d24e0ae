"""The base of every validated record, and readable messages for those that fail."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from histoaudit.core.errors import InputError

UNION_TAG = "Spec"  # ends the name of a union's member, which is no key of the user's file


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True)


def validate[SchemaT: BaseModel](schema: type[SchemaT], data: Any, source: str) -> SchemaT:
    """Validate `data`, or raise an InputError that lists every problem under the name `source`."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise explain(error, source, _keys_of(schema)) from None


def explain(error: ValidationError, source: str, known_keys: Iterable[str] = ()) -> InputError:
    problems = []
    for detail in error.errors():
        where = _field(detail["loc"])
        if detail["type"] == "extra_forbidden":
            problems.append(f"unknown key '{where}'; {suggest(str(detail['loc'][-1]), known_keys, 'remove it')}")
        elif detail["type"] == "missing":
            problems.append(f"the key '{where}' is missing; add it")
        elif detail["type"] in ("model_type", "dict_type"):
            problems.append(f"{where or 'the file'} must hold 'key: value' pairs")
        else:
            message = detail["msg"].removeprefix("Value error, ")
            problems.append(f"{where}: {message}" if where else message)
    return InputError(f"{source}: " + "\n  ".join(problems), "invalid_value", _field(error.errors()[0]["loc"]))


def _field(location: Iterable[int | str]) -> str:
    return ".".join(str(part) for part in location if not str(part).endswith(UNION_TAG))


def suggest(typed: str, known: Iterable[str], otherwise: str) -> str:
    close = difflib.get_close_matches(typed, [name for name in known if name != typed], n=1)
    return f"did you mean '{close[0]}'?" if close else otherwise


def _keys_of(schema: type[BaseModel]) -> set[str]:
    described = schema.model_json_schema()
    parts = [described, *described.get("$defs", {}).values()]
    return {key for part in parts for key in part.get("properties", {})}
