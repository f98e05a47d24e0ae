"""A tiny study of real tissue: breast fields with outlines, regions and typed nuclei, and one scanned slide."""

import json
import shutil

import pandas as pd
import pytest
import shapely
import yaml

from histoaudit.api import run_study
from histoaudit.study.qupath import Feature, write_geojson
from tests.support.cohorts import HOSTILE_SITE
from tests.support.needs import shared

SCANNED = "CMU-1-Small-Region.svs"
FIELD_OUTLINE = [(-5, -5), (300, -5), (350, 200), (345, 460), (-5, 460)]
SCANNED_OUTLINE = [(1000, 700), (1500, 650), (1650, 1800), (1500, 2800), (700, 2800), (950, 1700)]
NUCLEUS_RADIUS_PX = 7


def write_outline(path, points, name="Tumor"):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    region = f"<Regions><Region><Vertices>{vertices}</Vertices></Region></Regions>"
    path.write_text(f'<Annotations><Annotation Name="{name}">{region}</Annotation></Annotations>')
    return path


def write_tissue_study(folder, patients=14):
    """The first patient's name, and one class, are markup. The scanned slide is external and has no label."""
    slides, regions, points = (
        pd.read_csv(shared(f"breast/{name}.csv")) for name in ("slides", "regions", "nuclei_points")
    )
    both = regions.groupby("slide")["tissue"].nunique().loc[lambda count: count == 2].index
    slides = slides[slides["slide"].isin(both)].drop_duplicates("patient").head(patients).reset_index(drop=True)
    (folder / "images").mkdir(parents=True)
    for name in slides["slide"]:
        shutil.copyfile(shared("breast") / name, folder / name)
        drawn = points[points["slide"] == name][["x", "y", "type"]].to_numpy()
        with (folder / f"{name}.geojson").open("wb") as file:
            write_geojson(file, [Feature(shapely.Point(x, y).buffer(NUCLEUS_RADIUS_PX), kind) for x, y, kind in drawn])
    slides = slides.assign(
        cohort="internal",
        nuclei=slides["slide"] + ".geojson",
        annotation=write_outline(folder / "field.xml", FIELD_OUTLINE).name,
        coin=["heads", HOSTILE_SITE] * (patients // 2),
    )
    slides.loc[0, "patient"] = HOSTILE_SITE
    shutil.copyfile(shared(f"slides/{SCANNED}"), folder / SCANNED)
    scanned = {"slide": SCANNED, "patient": "skin", "cohort": "elsewhere"}
    scanned["annotation"] = write_outline(folder / "scanned.xml", SCANNED_OUTLINE).name
    pd.concat([slides, pd.DataFrame([scanned])]).to_csv(folder / "slides.csv", index=False)
    regions[regions["slide"].isin(slides["slide"])].to_csv(folder / "regions.csv", index=False)
    study = {
        "slides": "slides.csv",
        "regions": "regions.csv",
        "tiles": {"size_px": 112},
        "models": ["resnet18", {"name": "shufflenet_v2", "weights": "random"}],
        "folds": 2,
        "training": {"epochs": 1, "batch_size": 16},
        "sampling": {"masking_tiles": 1, "saliency_tiles": 1},
        "nuclei": {"from": "nuclei"},
        "tasks": {
            "tumour": {"label": {"from": "regions", "column": "tissue", "positive": "tumour"}},
            "coin": {"label": {"from": "slides", "column": "coin", "positive": "heads"}, "within": "Tumor"},
        },
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return folder / "study.yaml"


def with_atlas(run, folder, **changes):
    """The same run in another folder, with a changed viewer.json."""
    (folder / "store").symlink_to(run / "store")
    (folder / "viewer.json").write_text(json.dumps(json.loads((run / "viewer.json").read_text()) | changes))
    return folder


@pytest.fixture(scope="session")
def tissue_run(tmp_path_factory):
    """The folder of its results, which lies beside the study file."""
    study = write_tissue_study(tmp_path_factory.mktemp("tissue"))
    return run_study(study, study.parent / "out").report.parent
