"""Paints lung adenocarcinoma in miniature, so that a tile of 32 px shows a growth pattern and about ten nuclei.

A subtype is a pattern of spaces. Benign tissue has the same patterns, and differs from tumour in its nuclei alone.
A metastasis has less fibrosis than a primary tumour, and hollow-looking nuclei.
Nothing that is painted depends on a mutation.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from histoaudit.imaging.arrays import RGB, Mask
from histoaudit.phantom.tissue import Field, NuclearLook, Staining, blob, photograph, scattered, texture

# Each pattern's spaces: how far apart they lie, in pixels, and their shape.
SPACES = {
    "acinar": (20, NuclearLook(4.8, 1.2, 0.05, 0)),
    "lepidic": (27, NuclearLook(8.0, 1.4, 0.15, 0)),
    "papillary": (19, NuclearLook(4.2, 3.0, 0.1, 0)),
    "micropapillary": (12, NuclearLook(2.7, 1.5, 0.35, 0)),
    "mucinous": (24, NuclearLook(6.5, 1.5, 0.1, 0)),
}
SUBTYPES = (*SPACES, "solid")
NUCLEUS_SPACING_PX = 10
NUCLEUS_VERTICES = 12
NEOPLASTIC, EPITHELIAL, INFLAMMATORY, CONNECTIVE = "Neoplastic", "Epithelial", "Inflammatory", "Connective"
LOOKS = {
    NEOPLASTIC: NuclearLook(3.3, 1.4, 0.12, 0.3),
    EPITHELIAL: NuclearLook(2.1, 1.15, 0.02, 0.05),
    INFLAMMATORY: NuclearLook(1.6, 1.05, 0, 0.02),
    CONNECTIVE: NuclearLook(1.8, 2.4, 0, 0.05),
}
STROMAL_SHARE = 0.07  # of the nuclei, for each of the two stromal types


@dataclass(frozen=True)
class Nucleus:
    kind: str
    ring: Field  # rows of (x, y)


def paint_lung(
    tissue: Mask,
    tumour: Mask,
    subtypes: NDArray[np.str_],
    metastatic: bool,
    staining: Staining,
    rng: np.random.Generator,
) -> tuple[RGB, list[Nucleus]]:
    """`subtypes` names the pattern at each pixel. The two marks of a metastasis vary, so the classes overlap."""
    shape = tissue.shape
    fibrosis, clearing = rng.normal((0.06, 0.5) if metastatic else (0.10, 0.1), (0.025, 0.14))
    eosin = 0.42 + 0.06 * texture(shape, (1.2, 1.2), rng) + fibrosis * texture(shape, (0.8, 7), rng)
    haematoxylin = 0.16 + 0.025 * texture(shape, (2, 2), rng)
    spaces = _spaces(subtypes, rng)
    cells, mucin = tissue & ~spaces, tissue & spaces & (subtypes == "mucinous")
    nuclei = _nuclei(cells, tumour, rng)
    numbers = _numbered(nuclei, shape)
    neoplastic = np.array([False, *(each.kind == NEOPLASTIC for each in nuclei)])[numbers]
    clumping = np.array([0, *(LOOKS[each.kind].clumping for each in nuclei)])[numbers]
    chromatin = rng.uniform(1.0, 1.3, len(nuclei) + 1)[numbers] + clumping * texture(shape, (0.8, 0.8), rng)
    chromatin[ndimage.binary_erosion(neoplastic)] *= 1 - clearing
    haematoxylin = np.where(numbers, chromatin, haematoxylin * cells + 0.2 * mucin)
    return photograph(haematoxylin, np.where(numbers, 0.15, eosin * cells), staining, rng), nuclei


def _spaces(subtypes: NDArray[np.str_], rng: np.random.Generator) -> Mask:
    spaces = np.zeros(subtypes.shape, bool)
    for name, (spacing_px, look) in SPACES.items():
        if (area := subtypes == name).any():
            pattern = np.zeros(subtypes.shape, bool)
            for centre in scattered(subtypes.shape, spacing_px, 0.15, rng):
                pattern[blob(subtypes.shape, centre, look, rng)] = True
            spaces |= pattern & area
    return spaces


def _nuclei(cells: Mask, tumour: Mask, rng: np.random.Generator) -> list[Nucleus]:
    angles = np.linspace(0, 2 * np.pi, NUCLEUS_VERTICES, endpoint=False)
    nuclei = []
    for y, x in scattered(cells.shape, NUCLEUS_SPACING_PX, 0.2, rng):
        if 0 <= y < cells.shape[0] and 0 <= x < cells.shape[1] and cells[int(y), int(x)]:
            draw, size, turn, phase = rng.random(4)
            own = NEOPLASTIC if tumour[int(y), int(x)] else EPITHELIAL
            kind = (INFLAMMATORY, CONNECTIVE, own)[min(int(draw / STROMAL_SHARE), 2)]
            look = LOOKS[kind]
            edge = look.radius_px * (0.85 + 0.3 * size) * (1 + look.lobes * np.cos(3 * angles + 2 * np.pi * phase))
            stretch = np.sqrt(look.elongation)
            ring = edge * (np.cos(angles) * stretch + 1j * np.sin(angles) / stretch) * np.exp(1j * np.pi * turn)
            nuclei.append(Nucleus(kind, np.c_[x + ring.real, y + ring.imag].round(1)))
    return nuclei


def _numbered(nuclei: list[Nucleus], shape: tuple[int, ...]) -> NDArray[np.int32]:
    """Drawn three times as fine, so that a pixel belongs to the nucleus that holds its centre."""
    image = Image.new("I", (3 * shape[1], 3 * shape[0]))
    pen = ImageDraw.Draw(image)
    for number, nucleus in enumerate(nuclei, start=1):
        pen.polygon((3 * nucleus.ring).ravel().tolist(), fill=number)
    return np.asarray(image)[1::3, 1::3]
