"""A synthetic cohort built like the paper's, in which the paper's three conclusions are true by construction.

kras      Leaves no mark on the tissue. It goes with solid growth over slides, but not over the sequenced regions.
primary   Shows in the nuclei and outside them, and the external cohort has primary tumours only.
tumour    Shows in the nuclei alone.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import yaml

from histoaudit.core.recipes import RANDOM_WEIGHTS
from histoaudit.phantom.files import resnet18_from, start_cohort, write_imagescope, write_svs
from histoaudit.phantom.lung_patients import EXCLUSIONS, GROUPS, SITES, Group, slide_table
from histoaudit.phantom.lung_slide import BLOCK_PX, TILE_PX, LungSlide, make_lung_slide
from histoaudit.phantom.tissue import MPP, Staining
from histoaudit.study.profiles import paper_template
from histoaudit.study.qupath import Feature, write_geojson

# For each microdissected slide: its regions, and how many of them hold no mutation.
REGIONS = {
    "KRAS": [(11, 5), (11, 4), (11, 4), (11, 4), (11, 0), (11, 0), (11, 0), (10, 0), (10, 0), (10, 0), (11, 0)],
    "EGFR": [(11, 0)] * 9 + [(10, 0)],
}


def write_lung_cohort(
    folder: Path, seed: int, weights: Path | None = None, one_network: bool = False, groups: Sequence[Group] = GROUPS
) -> Path:
    """Write slides, outlines, nuclei, tables and the study file into `folder`, and return the study file.

    `weights` are ResNet-18's. ShuffleNet's come from a host that many labs cannot reach, so it starts from random ones.
    """
    models: list[Any] = [resnet18_from(weights)]
    models += [] if one_network else ["resnet34", "resnet50", {"name": "shufflenet_v2", "weights": RANDOM_WEIGHTS}]
    study = start_cohort(folder, yaml.safe_dump(_study(seed, models), sort_keys=False, default_flow_style=None))
    rng = np.random.default_rng(seed)
    table = slide_table(rng, groups)
    stains = {site: Staining.of_a_site(rng) for sites in SITES.values() for site in sites}
    sequenced = {driver: iter(counts) for driver, counts in REGIONS.items()}
    slides, regions = [], list[dict[str, Any]]()
    for row, slide_rng in zip(table.to_dict("records"), rng.spawn(len(table)), strict=True):
        layout = row.pop("layout")
        if any(row[rule] == "yes" for rule in EXCLUSIONS):
            slides.append(row)  # the study's filters leave it out, so it needs no files
            continue
        count, wild_type = next(sequenced[row["driver"]]) if layout == "microdissected" else (0, 0)
        staining = stains[row["site"]].on_a_slide(slide_rng)
        slide = make_lung_slide(layout, row["subtype"], row["origin"] == "metastatic", count, staining, slide_rng)
        patterns = "; ".join(sorted({block.subtype for block in slide.tumour}))
        slides.append(row | _write(folder, row["slide"], slide) | {"patterns": patterns})
        regions += _regions(row["slide"], slide, ["wild type"] * wild_type + [row["driver"]] * (count - wild_type))
    pd.DataFrame(slides).to_csv(folder / "slides.csv", index=False)
    pd.DataFrame(regions).to_csv(folder / "regions.csv", index=False)
    return study


def _study(seed: int, models: list[Any]) -> dict[str, Any]:
    """The template's rules, tasks and folds, on small tiles and few of them."""
    template: dict[str, Any] = yaml.load(paper_template(), yaml.BaseLoader)
    return template | {
        "tiles": {"size_px": TILE_PX, "mpp": MPP},
        "models": models,
        "nuclei": {"from": "nuclei"},
        "seed": seed,
        "synthetic": True,
        "training": {"tiles_per_slide": 8},
        "sampling": {"masking_tiles": 8, "saliency_tiles": 2},
    }


def _write(folder: Path, name: str, slide: LungSlide) -> dict[str, str]:
    files = {"annotation": name.replace(".svs", ".xml"), "nuclei": name.replace(".svs", ".geojson")}
    write_svs(folder / name, slide.pixels, MPP)
    sheets = [block.ring for block in slide.tumour if block.subtype == "solid"]
    write_imagescope(folder / files["annotation"], {"Tumor": (slide.outlines, []), "Sheet": (sheets, [])}, MPP)
    with (folder / files["nuclei"]).open("wb") as file:
        write_geojson(file, (Feature(shapely.Polygon(each.ring), each.kind) for each in slide.nuclei))
    return files


def _regions(name: str, slide: LungSlide, drivers: list[str]) -> Iterator[dict[str, Any]]:
    for block, driver in zip(slide.regions, drivers, strict=True):
        place = {"x": block.x, "y": block.y, "width": BLOCK_PX, "height": BLOCK_PX}
        yield {"slide": name, **place, "driver": driver, "patterns": block.subtype}
