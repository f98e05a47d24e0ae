"""One slide's scores by a registered model."""

from dataclasses import dataclass

import pandas as pd
from scipy.special import expit

from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.schema import Schema

NOT_LOCALISING = "The model has not been shown to localise: a tile's colour says nothing about that place."


class Prediction(Schema):
    """It never travels without its model's verdict."""

    score: float  # a logit
    probability: float
    call: str  # empty for a model of tiles, whose label varies within a slide
    positive_share: float  # of the tiles
    tiles: int
    model: str
    verdict: str
    reason: str
    scope: str


@dataclass(frozen=True)
class ScoredSlide:
    model: RegisteredModel
    tiles: pd.DataFrame  # x, y and score
    score: float
    side_level0_px: int
    grid_shape: tuple[int, int]
    thumbnail: bytes  # covers exactly the grid
    origin_px: tuple[int, int] = (0, 0)
    beyond_scope: str = ""

    @property
    def threshold_logit(self) -> float:
        return self.model.audit.threshold or 0.0

    @property
    def prediction(self) -> Prediction:
        audit = self.model.audit
        call = audit.positive if self.score >= self.threshold_logit else audit.negative
        return Prediction(
            score=self.score,
            probability=expit(self.score),
            call="" if audit.unit == "tile" else call,
            positive_share=(self.tiles["score"] >= self.threshold_logit).mean(),
            tiles=len(self.tiles),
            model=self.model.name,
            verdict=audit.verdict,
            reason=audit.reason,
            scope=f"{self.model.scope} {self.beyond_scope}".strip(),
        )
