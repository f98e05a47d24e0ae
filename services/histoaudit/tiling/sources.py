"""Which slide files may be read, and their digests."""

import hashlib
from collections.abc import Set
from pathlib import Path

from histoaudit.core.errors import InputError, SlideError
from histoaudit.core.schema import Schema
from histoaudit.core.store import Store, digest_of

REMEMBER_FROM_BYTES = 8 << 20  # a smaller file is hashed faster than a record is fetched


class KnownDigest(Schema):
    sha256: str


def allowed_path(path: str, roots: Set[Path]) -> Path:
    """`roots` are resolved folders or files. A link counts as the place that it leads to."""
    resolved = Path(path).resolve()
    if roots.isdisjoint([resolved, *resolved.parents]):
        raise InputError(
            f"{path}: is outside the folders that the tiling service may read. Add its folder to the "
            "service's HISTOAUDIT_SLIDE_ROOTS.",
            "path_not_allowed",
        )
    return resolved


def slide_digest(store: Store, path: Path) -> str:
    """SHA-256 of the file; for a format of several files, a hash of their digests."""
    try:
        digests = [_file_digest(store, part) for part in [path, *_companions(path)]]
    except OSError as error:
        raise SlideError(f"cannot be read ({error.strerror}). Check the file.", "unreadable_slide") from None
    return digests[0] if len(digests) == 1 else digest_of(digests)


def _companions(path: Path) -> list[Path]:
    if path.suffix.lower() == ".mrxs":
        return sorted(part for part in path.with_suffix("").iterdir() if part.is_file())
    if path.suffix.lower() in (".vms", ".vmu"):
        return sorted(part for part in path.parent.iterdir() if part.is_file() and part.name.startswith(path.stem))
    return []


def _file_digest(store: Store, path: Path) -> str:
    status = path.stat()
    # The change time moves with every write, and unlike the modification time it cannot be set back.
    identity = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    key = store.key("digests", digest_of(identity), "json")
    remember = status.st_size >= REMEMBER_FROM_BYTES
    if remember and store.exists(key):
        return store.get_json(key, KnownDigest).sha256
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if remember:
        store.put_json(KnownDigest(sha256=digest), key)
    return digest
