"""Keeps the C allocator from handing a tile's buffers back to the system, only to ask for them again."""

import numpy as np

LARGEST_REUSED_BYTES = 31 << 20  # glibc adapts to no more than 32 MiB


def reuse_large_buffers() -> None:
    """glibc sizes what it keeps by the largest block freed so far. This one is never touched, so it costs nothing."""
    np.empty(LARGEST_REUSED_BYTES, np.uint8)
