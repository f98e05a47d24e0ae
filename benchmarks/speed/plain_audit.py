"""An audit as one would write it with the peers: OpenSlide, torchstain, eager torch, captum and scikit-learn.

The segmenter, the edits and the sample are histoaudit's, since no peer has them. It writes no report.
"""

import hashlib
import warnings
from pathlib import Path

import numpy as np
import openslide
import pandas as pd
import torch
import torchstain
import torchvision
from captum.attr import GuidedGradCam
from sklearn.metrics import roc_auc_score

from histoaudit.core.recipes import DEFAULT_REFERENCE
from histoaudit.imaging.colour_edits import with_flat_glass, with_stain_of
from histoaudit.imaging.edits import masked_and_controls
from histoaudit.imaging.filters import rejection
from histoaudit.imaging.reference import to_stains
from histoaudit.segmentation.watershed import WatershedSegmenter
from histoaudit.study.sampling import sample_rank

TILE_PX, MPP = 112, 0.5
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MASKING_TILES, SALIENCY_TILES, CONTROL_DRAWS = 16, 4, 5  # histoaudit's defaults
BATCH_TILES, RESAMPLES = 16, 200
ARMS = ["masked", *(f"control_{draw}" for draw in range(CONTROL_DRAWS)), "stain", "stain_sham", "glass", "glass_sham"]


def normaliser():
    macenko = torchstain.normalizers.MacenkoNormalizer(backend="torch")
    return lambda tile: macenko.normalize(torch.from_numpy(tile).permute(2, 0, 1), stains=False)[0].byte().numpy()


def as_batch(tiles) -> torch.Tensor:
    levels = torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2).contiguous()
    return torchvision.transforms.functional.normalize(levels / 255, MEAN, STD)


def _read_tiles(folder: Path) -> pd.DataFrame:
    rows, normalise = [], normaliser()
    for name, regions in pd.read_csv(folder / "regions.csv").merge(pd.read_csv(folder / "slides.csv")).groupby("slide"):
        digest = hashlib.sha256((folder / name).read_bytes()).hexdigest()
        with openslide.OpenSlide(folder / name) as slide:
            for row in regions.to_dict("records"):
                raw = np.array(slide.read_region((row["x"], row["y"]), 0, (TILE_PX, TILE_PX)).convert("RGB"))
                if not rejection(raw):
                    extra = {"raw": raw, "tile": normalise(raw), "label": row["tissue"] == "tumour"}
                    rows.append(row | extra | {"slide_sha256": digest})
    return pd.DataFrame(rows)


def _interval(rows: pd.DataFrame, column: str, rng: np.random.Generator) -> np.ndarray:
    patients, labels, scores = list(rows.groupby("patient").indices.values()), rows["label"].values, rows[column].values
    draws = (
        np.concatenate([patients[n] for n in rng.integers(len(patients), size=len(patients))]) for _ in range(RESAMPLES)
    )
    return np.quantile([roc_auc_score(labels[draw], scores[draw]) for draw in draws], [0.025, 0.975])


def audit(cohort: str, out: str) -> None:
    warnings.filterwarnings("ignore", "Setting backward hooks")
    rng, segmenter = np.random.default_rng(0), WatershedSegmenter(to_stains(DEFAULT_REFERENCE))
    network = torchvision.models.resnet18(num_classes=1).eval()
    network.load_state_dict(torch.load(Path(cohort, "model.pt")))

    def score(tiles) -> np.ndarray:
        with torch.inference_mode():
            starts = range(0, len(tiles), BATCH_TILES)
            return np.concatenate([network(as_batch(tiles[at : at + BATCH_TILES]))[:, 0] for at in starts])

    tiles = _read_tiles(Path(cohort))
    tiles["score"] = score(tiles["tile"].tolist())
    internal = tiles[tiles["cohort"] == "internal"]
    # Each patient weighs 1, and a sampled tile stands for the others of its patient and label.
    alike, own = (internal.groupby(by)["x"].transform("size") for by in (["patient", "label"], "patient"))
    internal = internal.assign(weight=alike / alike.clip(upper=MASKING_TILES) / own)
    sample = internal.assign(rank=sample_rank(internal, 0)).query("rank < @MASKING_TILES").reset_index(drop=True)
    sample["nuclei"] = [segmenter.segment(raw, MPP).instances > 0 for raw in sample["raw"]]
    sample[ARMS] = [
        score(
            [
                *masked_and_controls(row.tile, row.nuclei, MPP, CONTROL_DRAWS, rng),
                *(with_stain_of(row.tile, sample["tile"][n], True) for n in rng.integers(len(sample), size=2)),
                *with_flat_glass(row.tile),
            ]
        )
        for row in sample.itertuples()
    ]
    explain, overlaps = GuidedGradCam(network, network.layer4), []
    for _, rows in sample[sample["rank"] < SALIENCY_TILES].groupby("patient"):
        maps = explain.attribute(as_batch(rows["tile"].tolist()).requires_grad_(), 0, interpolate_mode="bilinear")
        for saliency, nuclei in zip(maps.detach().abs().amax(1).numpy(), rows["nuclei"], strict=True):
            overlaps.append(nuclei[saliency >= 0.5 * saliency.max()].mean())
    intervals = [_interval(rows, "score", rng) for _, rows in tiles.groupby("cohort")]
    print(np.mean(overlaps), intervals, [_interval(sample, arm, rng) for arm in ARMS])
    tiles[["slide", "x", "y", "score"]].to_parquet(Path(out, "scores.parquet"))
    sample[["label", "weight", *ARMS]].to_parquet(Path(out, "edits.parquet"))
