"""What the gateway lets a registered model do: by its audit, or by an administrator's allowance."""

from dataclasses import dataclass

from histoaudit.core.errors import InputError, RefusedError
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.registry import Registry
from histoaudit.core.results import INTERNAL
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store, digest_of

PREDICTION_FILE = "prediction.json"
HEATMAP_FILE, GEOJSON_FILE, TILES_FILE = REGIONAL_FILES = "heatmap.png", "heatmap.geojson", "tiles.parquet"
# What each of a gateway's files is called after the slide's stem, when it is written to a folder.
FILE_ENDINGS = {HEATMAP_FILE: HEATMAP_FILE, GEOJSON_FILE: "geojson", TILES_FILE: "parquet", PREDICTION_FILE: "json"}
WITHHELD = "No heatmap is given: the model has not been shown to localise."


class Allowance(Schema):
    scoring: bool = False
    heatmaps: bool = False
    reason: str = ""


class Grant(Schema):
    """Goes with a heatmap that rests on an allowance, and so may be fetched only while that lasts."""

    model: str
    allowance: str  # its key

    def require_lasting(self, store: Store) -> None:
        model = Registry(store).find(self.model)
        if not (model and allowance_key(store, model) == self.allowance and Permit.of(store, model).gives_heatmaps):
            raise RefusedError(
                f"This file was made under an allowance for '{self.model}' that has ended. Ask an administrator.",
                "allowance_ended",
                "name",
            )


@dataclass(frozen=True)
class Permit:
    model: RegisteredModel
    allowance: Allowance | None

    @classmethod
    def of(cls, store: Store, model: RegisteredModel) -> Permit:
        return cls(model, store.find_json(allowance_key(store, model), Allowance))

    @property
    def objection(self) -> str:
        """Why it may not score by default, as a reason code. An audit that a gate stopped has tested nothing."""
        audit = self.model.audit
        if audit.verdict in ("deceptive", "not_predictive"):
            return audit.verdict
        stopped = ("skill", INTERNAL, "not_run") in [(each.kind, each.subject, each.outcome) for each in audit.checks]
        return "unaudited" if stopped else ""

    @property
    def scores(self) -> bool:
        return not self.objection or bool(self.allowance and self.allowance.scoring)

    @property
    def gives_heatmaps(self) -> bool:
        return self.scores and (self.model.localises or bool(self.allowance and self.allowance.heatmaps))

    def heatmap_grant(self, store: Store) -> Grant | None:
        """None if the audit alone lets it give heatmaps."""
        if Permit(self.model, None).gives_heatmaps:
            return None
        return Grant(model=self.model.name, allowance=allowance_key(store, self.model))

    @property
    def notices(self) -> list[str]:
        allowed = f"An administrator has allowed that: {self.allowance.reason if self.allowance else ''}"
        notices = [f"This score is from a model that is {self._fault}. {allowed}"] * bool(self.objection)
        if not self.model.localises:
            notices.append(
                f"The heatmap is from a model that has not been shown to localise. {allowed}"
                if self.gives_heatmaps
                else WITHHELD
            )
        return notices

    def require_scoring(self, has_annotation: bool, all_tissue: bool) -> None:
        name, within = self.model.name, self.model.predictor.within
        if not self.scores:
            raise RefusedError(
                f"'{name}' is {self._fault}, so it does not score slides. {self.model.audit.reason} Use another "
                "model, or ask an administrator to allow this one.",
                f"model_{self.objection}",
                "model",
            )
        if has_annotation and (all_tissue or not within):
            raise InputError(
                f"'{name}' is to score all tissue, so it needs no annotation. Leave it out.",
                "invalid_value",
                "annotation",
            )
        if within and not (has_annotation or all_tissue):
            raise InputError(
                f"'{name}' was audited only inside outlines of {within}. Give the slide's annotation, or ask for "
                "all tissue, which its verdict does not cover.",
                "needs_outlines",
                "annotation",
            )

    @property
    def _fault(self) -> str:
        return self.objection.replace("_", " ")


def allowance_key(store: Store, model: RegisteredModel) -> str:
    """Of the model's whole record, so that another model under the same name inherits nothing."""
    return store.key("allowances", digest_of(model.model_dump(mode="json")), "json")
