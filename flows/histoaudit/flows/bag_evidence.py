"""Gathers a head's scores of edited bags: with tiles removed, and with tiles edited and encoded again."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from histoaudit.core.nuclei import NUCLEI, Expectation, type_number
from histoaudit.core.packs import PackedImages
from histoaudit.core.results import (
    FEATURE_SHARE_COLUMN,
    GLASS_AND_INK_ARMS,
    INTERNAL,
    MASK_AREA_COLUMN,
    STAIN_ARMS,
    Sampling,
    masking_arms,
    masking_column,
)
from histoaudit.flows.audited import ROW_COLUMNS
from histoaudit.flows.bag_calls import FoldHeads, encoded
from histoaudit.flows.donors import with_donors
from histoaudit.flows.masks import require_both_classes_drawn
from histoaudit.flows.model_steps import with_masks
from histoaudit.flows.session import current_session
from histoaudit.imaging.codec import decode
from histoaudit.imaging.nuclei import of_type
from histoaudit.study.sampling import at_most_per_slide
from histoaudit.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class BagEdits:
    heads: FoldHeads
    encoder: str  # empty for feature files, which have no pixels to edit
    expectation: Expectation
    sampling: Sampling

    def of_slides(self, scored: pd.DataFrame) -> pd.DataFrame:
        """One row for each internal slide. Its `score` is the whole bag's, so a sample that loses the skill shows."""
        whole = scored[scored["cohort"] == INTERNAL]
        sample = at_most_per_slide(whole, self.sampling.bag_tiles, self.heads.dataset.seed)
        parts = [whole.groupby("bag")[ROW_COLUMNS].first()]
        if self.encoder:
            parts.append(self._without_nuisances(sample).groupby(sample["bag"]).first())
        if (tiles := self._with_shares(whole, sample)) is not None:
            # A bag's scores stand in each of its rows.
            parts.append(self.heads.score_reduced(tiles, self.sampling.control_draws).groupby(tiles["bag"]).mean())
        return pd.concat(parts, axis=1)

    def of_tiles(self, scored: pd.DataFrame) -> pd.DataFrame | None:
        """Where each tile is a bag, the feature is filled in, as for any model of tiles."""
        if not self.encoder:
            return None
        stands_for = self.heads.dataset.sample(self.sampling.masking_tiles)["stands_for"]
        sample = scored.loc[stands_for.index]
        parts = [sample[ROW_COLUMNS], stands_for, self._without_nuisances(sample)]
        if (masked := self._with_masks(sample)) is not None:
            relied_on, draws = self.expectation.relied_on_type, self.sampling.control_draws
            if self.expectation.source.subject != NUCLEI:
                parts.append(masked[[MASK_AREA_COLUMN]])
            for name in dict.fromkeys([relied_on, ""]):  # a type must be borne out by all nuclei
                request = pb.EncodeTilesRequest(
                    edit=pb.TILE_EDIT_MASK, control_draws=draws, seed=self.heads.dataset.seed, nucleus_type=name
                )
                scores = self._edited("Masking the expected feature", masked, request, masking_arms(draws))
                parts.append(scores if name == relied_on else scores.add_prefix(masking_column("audit", 0)))
        return pd.concat(parts, axis=1)

    def _without_nuisances(self, tiles: pd.DataFrame) -> pd.DataFrame:
        """Apart, since only the stain's donors depend on the task's labels."""
        stain, glass = (pb.EncodeTilesRequest(edit=each) for each in (pb.TILE_EDIT_STAIN, pb.TILE_EDIT_GLASS_AND_INK))
        restained = self._edited("Editing stain", with_donors(tiles, self.heads.dataset.seed), stain, STAIN_ARMS)
        return restained.join(self._edited("Editing glass and ink", tiles, glass, GLASS_AND_INK_ARMS))

    def _edited(
        self, step: str, tiles: pd.DataFrame, request: pb.EncodeTilesRequest, arms: tuple[str, ...]
    ) -> pd.DataFrame:
        request.encoder = self.encoder
        types = self.expectation.source.types if request.edit == pb.TILE_EDIT_MASK else ()
        located = encoded(step, tiles, self.heads.dataset.recipe, request, types)
        return pd.DataFrame({name: self.heads.score(located, name)["score"] for name in arms})

    def _with_shares(self, whole: pd.DataFrame, sample: pd.DataFrame) -> pd.DataFrame | None:
        """With how much of the expected feature each tile holds. Only a segmenter is too slow for whole bags."""
        source = self.expectation.source
        if FEATURE_SHARE_COLUMN in whole:
            return whole
        if (masked := self._with_masks(sample if source.drawn is None else whole)) is None:
            return None
        shares = masked[MASK_AREA_COLUMN].tolist()
        if name := self.expectation.relied_on_type:
            maps, number = PackedImages(current_session().store, masked, "types"), type_number(name, source.types)
            shares = [of_type(decode(maps[row]), number).mean() for row in range(len(maps))]
        # An empty file may only mean that nobody drew it.
        examined = (masked[MASK_AREA_COLUMN].groupby(masked["bag"]).transform("max") > 0) | (source.drawn is None)
        return masked.assign(**{FEATURE_SHARE_COLUMN: np.where(examined, shares, np.nan)})

    def _with_masks(self, tiles: pd.DataFrame) -> pd.DataFrame | None:
        dataset, source = self.heads.dataset, self.expectation.source
        if not (self.encoder and dataset.task.relies_on):
            return None
        if (masked := with_masks(tiles, dataset.recipe, source)) is not None:
            require_both_classes_drawn(masked, source, dataset.classes)
        return masked
