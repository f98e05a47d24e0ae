"""What masking each type of nucleus costs, in the audit's form and the paper's. It decides nothing."""

import itertools
from collections.abc import Sequence

from histoaudit.core.results import MASKING_FORMS, Masking, MaskingArm, NucleiEvidence, masking_column
from histoaudit.statistics.auroc import auroc
from histoaudit.statistics.jackknife import Estimate, mean_of, proportion_interval
from histoaudit.statistics.performance import recall
from histoaudit.statistics.skill_lost import SkillLost
from histoaudit.statistics.units import Cohort


def with_masking(nuclei: NucleiEvidence, edits: Cohort | None, threshold: float | None) -> NucleiEvidence:
    if edits is None or not (rarer := edits.raw().rarer_class_patients):
        return nuclei

    def arm(columns: Sequence[str]) -> tuple[Estimate, MaskingArm]:
        area = mean_of([auroc(edits.scored(column)) for column in columns])
        recalls = [
            recall(edits.raw(column), label, threshold)
            for column, label in itertools.product(columns, (True, False))
            if threshold is not None
        ]
        accuracy = proportion_interval(mean_of([each for each in recalls if each]), rarer) if recalls else None
        return area, MaskingArm(auroc=proportion_interval(area, rarer), weighted_accuracy=accuracy)

    rows, (reference, unedited) = [], arm(["score"])
    has_skill = unedited.auroc.low is not None and unedited.auroc.low > 0.5
    for (number, name), form in itertools.product(enumerate(("", *nuclei.types)), MASKING_FORMS):
        if draws := [
            column for column in edits.tiles.columns if column.startswith(masking_column(form, number, "control"))
        ]:
            (without, masked), (displaced, control) = arm([masking_column(form, number, "masked")]), arm(draws)
            lost = SkillLost.paired(reference, displaced - without).interval() if has_skill else None
            rows.append(
                Masking(
                    form=form, nucleus_type=name, unedited=unedited, masked=masked, control=control, skill_lost=lost
                )
            )
    return nuclei.model_copy(update={"masking": rows})
