"""An audited model, as the registry records it."""

from histoaudit.core.results import Audit
from histoaudit.core.schema import Schema
from histoaudit.core.study_result import Predictor


class RegisteredModel(Schema):
    name: str
    audit: Audit
    predictor: Predictor
    models: list[str]  # manifests; a score is their median
    code_sha256: str  # registering it is what trusts this code; empty if it has none
    plan_sha256: str
    synthetic: bool

    @property
    def localises(self) -> bool:
        """Whether a tile's score was tested against truth that differs within a patient."""
        passed = {(check.kind, check.subject) for check in self.audit.checks if check.outcome == "pass"}
        by_tile = self.audit.unit == "tile" and ("confounder", "patient") in passed
        return by_tile or any(kind == "region" for kind, _ in passed)

    @property
    def scope(self) -> str:
        """What its verdict is about."""
        audit, tiles = self.audit, self.predictor.tiles
        cohorts = ", ".join(dict.fromkeys(row.cohort for row in audit.performance))
        attributes = ", ".join(each.attribute for each in audit.attributes) or "none"
        seen = f"tiles of {tiles.size_px} px at {tiles.mpp:g} µm per pixel" if tiles else "feature files"
        return (
            f"{audit.positive} against {audit.negative}, on {seen}"
            + (f" inside outlines of {self.predictor.within}" if self.predictor.within else "")
            + f". Audited on {audit.patients} {'synthetic ' if self.synthetic else ''}patients; cohorts: {cohorts}; "
            f"attributes: {attributes}."
        )
