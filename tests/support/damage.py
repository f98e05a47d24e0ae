"""Harm to stored files."""

import io
import json
import os
from collections import defaultdict


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def flip(path, keep_time=True, place=None):
    """As a failing disk does it, which leaves the file's time as it was."""
    data, before = path.read_bytes(), path.stat()
    path.write_bytes(flipped(data, len(data) // 2 if place is None else place))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite(store, key, change=lambda data: flipped(data, len(data) // 2)):
    """In a folder or on S3."""
    data = change(store._blobs.get(key))
    store._blobs.put(key, io.BytesIO(data), len(data))


def manifests_by_stage(folder):
    found = defaultdict(list)
    for path in sorted(folder.rglob("manifests/*.json")):
        fields = json.loads(path.read_bytes())
        found[fields["stage"]].append((path, fields))
    return found
