"""Exact quantiles near the top of many values, by counting: a processor counts far faster than it sorts."""

import numpy as np

from histoaudit.imaging.arrays import Floats
from histoaudit.imaging.compiled import compiled

SAMPLE_STRIDE = 97  # a prime, so that the sample does not follow a column of a tile
LIMIT = 1e6  # every value lies within this of zero


@compiled
def from_top(values: Floats, place: float) -> float:
    """The value at this place in falling order, where 0 is the largest. Between places it is linear, as numpy's is."""
    rank, fraction = int(place) + 2, place % 1
    # A sample gives a level that is nearly always a little too low, and few values lie above it.
    sample = values[::SAMPLE_STRIDE].copy()
    tail = _at_least(values, _largest(sample, min(sample.size, int(1.4 * rank / SAMPLE_STRIDE) + 8)))
    if tail.size < rank:
        tail = values
    return fraction * _largest(tail, rank) + (1 - fraction) * _largest(tail, rank - 1)


@compiled
def _at_least(values: Floats, level: float) -> Floats:
    """Few are, so their flags are searched eight at a time."""
    flags, least = np.zeros(values.size // 8 * 8 + 8, np.uint8), np.float32(level)
    for i in range(values.size):
        flags[i] = values[i] >= least
    found, count = np.empty(values.size + 1, np.float32), 0
    for number, eight in enumerate(flags.view(np.uint64)):
        if eight:
            for i in range(8 * number, min(8 * number + 8, values.size)):
                found[count] = values[i]
                count += flags[i]
    return found[:count]


@compiled
def _largest(values: Floats, rank: int) -> float:
    """The largest for rank 1, and so on. The range is halved until no number lies inside it."""
    low, middle, high = np.float32(-LIMIT), np.float32(0), np.float32(LIMIT)
    while low < middle and middle < high:
        reaching = np.int32(0)
        for i in range(values.size):
            reaching = np.int32(reaching + (values[i] >= middle))
        low, high = (middle, high) if reaching >= rank else (low, middle)
        middle = (low + high) * np.float32(0.5)
    return float(low)
