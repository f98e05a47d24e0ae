"""A whole audit of a given model, and what its light segmenter gains."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.harness import CORES, HISTOAUDIT, Row, Turn, measure, script, warm, whole_process

STAGE = "Audit of a given ResNet-18"
HOVERNET_SAMPLE_PX = 164  # exactly 2 x 2 of its windows at 20x, so that none of its work is wasted
MAX_MEDIAN_LOGIT_GAP, MAX_AUROC_GAP = 0.05, 0.02


def hovernet_on_a_sample() -> Callable[[], object]:
    from PIL import Image

    from benchmarks.speed.audit_cohort import BREAST
    from histoaudit.core.nuclei import PANNUKE_TYPES
    from histoaudit.models.hovernet import HoverNet
    from histoaudit.segmentation.neural import NeuralSegmenter

    pixels = np.array(Image.open(min((BREAST / "images").iterdir())))[:HOVERNET_SAMPLE_PX, :HOVERNET_SAMPLE_PX]
    segmenter = NeuralSegmenter(HoverNet("fast", len(PANNUKE_TYPES)), 0.25, PANNUKE_TYPES, "cpu", len(CORES))
    segmenter.segment(pixels[:80, :80], 0.5)  # so that its first call's costs are not scaled up
    return lambda: len(segmenter.segment(pixels, 0.5))


def run_audit(study: Path) -> Turn:
    def read(out: Path) -> tuple[dict, pd.DataFrame]:
        return json.loads((out / "audit.json").read_text())["audits"][0], pd.read_parquet(out / "scores.parquet")

    return measure(whole_process(lambda out: [*HISTOAUDIT, "run", study, "--out", out], read), turns=1)


def _same_scores(ours: tuple[dict, pd.DataFrame], theirs: list[pd.DataFrame]) -> str:
    from sklearn.metrics import roc_auc_score

    (audit, scores), (their_scores, edits) = ours, theirs
    pairs = scores.merge(their_scores, on=["slide", "x", "y"])
    gap = (pairs["score_x"] - pairs["score_y"]).abs().median()
    masked = next(check["challenged_auroc"] for check in audit["checks"] if check["kind"] == "feature")
    masked_gap = abs(masked - roc_auc_score(edits["label"], edits["masked"], sample_weight=edits["weight"]))
    assert len(pairs) == len(scores) == len(their_scores)
    assert gap < MAX_MEDIAN_LOGIT_GAP, gap
    assert masked_gap < MAX_AUROC_GAP, masked_gap
    return f"Same tiles; median logit within {gap:.3f}, masked AUROC within {masked_gap:.3f}"


def rows(scratch: Path) -> Iterator[Row]:
    from benchmarks.speed import audit_cohort, plain_audit

    def read_plain(out: Path) -> list[pd.DataFrame]:
        return [pd.read_parquet(out / f"{name}.parquet") for name in ("scores", "edits")]

    audit_cohort.write_cohort(scratch)
    ours = run_audit(audit_cohort.write_study(scratch, "default.yaml"))
    _, scores = ours.output

    def row(case: str, peer_name: str, peer: Turn, target: float | None, agreement: str = "") -> Row:
        return Row(STAGE, case, len(CORES), ours, peer_name, peer, peer.seconds / ours.seconds, target, agreement)

    plain = measure(whole_process(lambda out: script(plain_audit.audit, scratch, out), read_plain), turns=1)
    case = f"{len(scores):,} tiles of {plain_audit.TILE_PX} px; same segmenter and sample"
    yield row(case, "Plain loop", plain, 1.5, _same_scores(ours.output, plain.output))

    hovernet = measure(warm(hovernet_on_a_sample, warm_up=False), turns=1)
    tile_s = hovernet.seconds * (plain_audit.TILE_PX / HOVERNET_SAMPLE_PX) ** 2
    sampled, internal = len(plain.output[1]), (scores["cohort"] == "internal").sum()
    scaled = Turn(ours.seconds + sampled * tile_s, 0)
    yield row("The gain of the segmenter", "histoaudit with HoVer-Net, scaled", scaled, None)
    # A lower bound, since its saliency and masking stay on the sample.
    scaled = replace(scaled, seconds=plain.seconds + internal * tile_s)
    yield row("Our defaults against the paper's way", "Plain loop, HoVer-Net on every tile, scaled", scaled, 50)
