"""The bootstrap."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.harness import Row, compare, warm

SCORES = 100_000
MAX_INTERVAL_GAP = 0.1  # of its width; each side draws its own 1,000 resamples


def _scores(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(count)
    labels = rng.random(count) < 0.4
    return rng.normal(labels), labels


def our_bootstrap(count: int) -> Callable[[], tuple[float, float]]:
    from histoaudit.statistics.bootstrap import bootstrap

    scores, labels = _scores(count)

    def work() -> tuple[float, float]:
        summary = bootstrap(scores, labels, [0], len(os.sched_getaffinity(0)))["auroc"].summary()
        return summary.low, summary.high

    bootstrap(scores[:100], labels[:100], [0])
    return work


def rapidstats_bootstrap(count: int) -> Callable[[], tuple[float, float]]:
    import rapidstats

    scores, labels = _scores(count)
    resampling = rapidstats.Bootstrap(iterations=1000, method="percentile", seed=0)
    resampling.roc_auc(labels[:100], scores[:100])
    return lambda: resampling.roc_auc(labels, scores)[::2]


def _same_interval(ours: tuple[float, float], theirs: tuple[float, float]) -> str:
    gap = np.abs(np.subtract(ours, theirs)).max() / (theirs[1] - theirs[0])
    assert gap < MAX_INTERVAL_GAP, (ours, theirs)
    return f"Limits within {gap:.0%} of the interval's width"


def rows(scratch: Path) -> Iterator[Row]:
    cases = (SCORES, 1, 15, 3), (SCORES, 2, 15, 1), (SCORES // 100, 1, None, 3), (10 * SCORES, 1, None, 1)
    for count, threads, target, turns in cases:
        yield compare(
            "1,000 AUROC bootstraps",
            f"{count:,} scores",
            warm(our_bootstrap, count, warm_up=False),
            "rapidstats",
            warm(rapidstats_bootstrap, count, warm_up=False),
            _same_interval,
            target,
            threads,
            turns,
        )
