"""A checksum inside the bytes that it covers, for what is not named by its own digest.

It is the first "sha256:" in them, and the SHA-256 of the whole with its own 64 digits set to zero.
"""

import hashlib

MARK, ZEROS = b"sha256:", b"0" * 64
BLANK_SEAL = (MARK + ZEROS).decode()


def sealed(data: bytes) -> bytes:
    """Fills in BLANK_SEAL."""
    return data.replace(MARK + ZEROS, MARK + hashlib.sha256(data).hexdigest().encode(), 1)


def is_intact(data: bytes) -> bool:
    if (mark := data.find(MARK)) < 0:
        return False
    start, end, view = mark + len(MARK), mark + len(BLANK_SEAL), memoryview(data)
    digest = hashlib.sha256(view[:start])
    digest.update(ZEROS)
    digest.update(view[end:])
    return data[start:end] == digest.hexdigest().encode()
