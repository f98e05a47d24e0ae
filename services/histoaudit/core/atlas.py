"""viewer.json: where a run's slides, models and scores lie in the store, and whom each model has seen."""

from histoaudit.core.schema import Schema

ATLAS_FILE = "viewer.json"


class FoldPatients(Schema):
    seen: list[str]  # in training or validation
    tested: list[str]


class AuditPlaces(Schema):
    tiling: int  # which of the atlas's tilings it used
    models: list[str]  # each fold's manifest
    folds: list[FoldPatients]  # one for each of `models`


class Atlas(Schema):
    plan: str
    audit: str
    scores: str
    tilings: list[dict[str, str]]  # for each recipe, each slide's manifest
    audits: list[AuditPlaces]
