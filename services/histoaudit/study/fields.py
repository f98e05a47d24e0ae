"""Field types that the parts of a study file share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list), Field(max_length=50)]
