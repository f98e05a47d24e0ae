"""viewer.json: where a run's slides, models and scores lie in the store, and whom each model has seen."""

from histoaudit.core.schema import Schema

ATLAS_FILE = "viewer.json"


class FoldPatients(Schema):
    seen: list[str]  # in training or validation
    tested: list[str]


class Atlas(Schema):
    plan: str
    audit: str
    scores: str
    tilings: dict[str, str]  # each slide's manifest
    folds: dict[str, list[FoldPatients]]  # by task
    models: list[list[str]]  # for each audit, each fold's manifest
