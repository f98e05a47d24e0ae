"""viewer.json: where a run's slides, models and scores lie in the store, and whom each model has seen."""

import json
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.schema import Schema, validate
from histoaudit.core.store import check_format

ATLAS_FILE = "viewer.json"
RUN_AGAIN = "Run the study again with the same --out; only what changed is computed."


class FoldPatients(Schema):
    seen: list[str]  # in training or validation
    tested: list[str]


class AuditPlaces(Schema):
    tiling: int  # which of the atlas's tilings it used
    models: list[str]  # a copy of each fold's manifest, named by its bytes
    folds: list[FoldPatients]  # one for each of `models`


class Atlas(Schema):
    plan: str
    audit: str
    scores: str
    tilings: list[dict[str, str]]  # for each recipe, each slide's manifest
    audits: list[AuditPlaces]


def read_atlas(folder: Path) -> Atlas:
    path = folder / ATLAS_FILE
    try:
        fields = dict(json.loads(path.read_bytes()))
    except OSError:
        raise InputError(
            f"{folder}: has no {ATLAS_FILE}. Name the --out folder of a finished 'histoaudit run'; an audit of "
            "scores has no slides to show.",
            "not_a_run",
        ) from None
    except ValueError, TypeError:
        raise InputError(f"{path}: is damaged. {RUN_AGAIN}", "not_a_run") from None
    check_format(fields.pop("format", None), str(path))
    return validate(Atlas, fields, str(path))
