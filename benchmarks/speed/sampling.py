"""What the sampling of tiles gains in a whole audit, and that it leaves the verdict as it is."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.audit import STAGE, run_audit
from benchmarks.speed.audit_cohort import write_cohort, write_study
from benchmarks.speed.harness import CORES, Row

EVERY_TILE = 1000


def _same_verdict(sampled: dict, whole: dict) -> str:
    pairs = list(zip(sampled["checks"], whole["checks"], strict=True))
    gap = max(abs(a["skill_lost"]["value"] - b["skill_lost"]["value"]) for a, b in pairs if a["skill_lost"])
    same = sum(a["outcome"] == b["outcome"] for a, b in pairs)
    assert sampled["verdict"] == whole["verdict"], (sampled["reason"], whole["reason"])
    return f"Both {whole['verdict']}; {same} of {len(pairs)} checks end alike; skill lost within {gap:.3f}"


def rows(scratch: Path) -> Iterator[Row]:
    write_cohort(scratch)
    sampled = run_audit(write_study(scratch, "default.yaml"))
    whole = run_audit(write_study(scratch, "whole.yaml", masking_tiles=EVERY_TILE, saliency_tiles=EVERY_TILE))
    ratio, agreement = whole.seconds / sampled.seconds, _same_verdict(sampled.output[0], whole.output[0])
    yield Row(STAGE, "The gain of sampling", len(CORES), sampled, "Every tile", whole, ratio, None, agreement)
