"""Converts between the stored stain reference and the arrays that the pixel code uses."""

import numpy as np

from histoaudit.core.recipes import StainReference
from histoaudit.imaging.macenko import Stains


def to_stains(reference: StainReference) -> Stains:
    return Stains(np.array([reference.haematoxylin, reference.eosin]).T, np.array(reference.max_concentration))


def to_reference(stains: Stains) -> StainReference:
    # Rounded, so that the last bits of one machine's arithmetic do not rename every tile.
    haematoxylin, eosin = stains.directions.T.round(6).tolist()
    strongest = stains.max_concentration.round(6).tolist()
    return StainReference(haematoxylin=haematoxylin, eosin=eosin, max_concentration=strongest)
