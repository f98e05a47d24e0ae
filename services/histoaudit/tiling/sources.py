"""Which slide files may be read, and their digests."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import PurePosixPath

from histoaudit.core.archive import archive_of
from histoaudit.core.errors import InputError
from histoaudit.core.places import UPLOAD_SCHEME, is_remote
from histoaudit.core.settings import Settings
from histoaudit.core.slide_copies import LocalCopy
from histoaudit.core.slide_files import KnownDigest, SlideFiles, find_slide, reading
from histoaudit.core.store import Store, digest_of

REMEMBER_FROM_BYTES = 8 << 20  # a smaller local slide is hashed faster than a record is fetched


class AllowedSlides:
    """The settings' roots are folders, files or S3 prefixes. A link counts as the place that it leads to."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._roots = settings, set(map(_resolved, filter(None, settings.slide_roots)))

    def find(self, address: str, tenant: str) -> SlideFiles:
        if not address.startswith(f"{UPLOAD_SCHEME}{tenant}/"):
            self._require_allowed([address], address, tenant)
        files = find_slide(address, self._settings)
        self._require_allowed(files.link_targets(), address, tenant)
        return files

    def _require_allowed(self, places: Iterable[str], address: str, tenant: str) -> None:
        archive = {_resolved(archive_of(self._settings, tenant))} if self._settings.archive else set()
        for place in map(_resolved, places):
            above = {place, *place.parents}
            if ".." in place.parts or not (above & self._roots or above & archive):
                raise InputError(
                    f"{address}: is outside the folders that the tiling service may read. Add its folder to the "
                    "service's HISTOAUDIT_SLIDE_ROOTS.",
                    "path_not_allowed",
                    "slide.path",
                )


def slide_digest(store: Store, copy: LocalCopy) -> str:
    """SHA-256 of the file; for a slide of several files, a hash of their digests. Where it lies does not matter."""
    files = copy.files
    if files.parts[0].address.startswith(UPLOAD_SCHEME):
        return _of_parts(files, [part.version for part in files.parts])
    remember = copy.is_remote or files.size_bytes >= REMEMBER_FROM_BYTES
    state = [[each.address, each.size_bytes, each.version] for each in files.parts]
    key = store.key("digests", store.pseudonym("files", state), "json") if remember else ""
    if remember and (known := store.find_intact(key, KnownDigest)):
        return known.sha256
    digests = []
    for path in copy.paths():
        with reading(), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    digest = _of_parts(files, digests)
    if remember:
        store.put_json(KnownDigest(sha256=digest), key)
    return digest


def _of_parts(files: SlideFiles, digests: list[str]) -> str:
    if files.kind == "tiles":
        return digest_of({"tiles": digests})
    return digests[0] if len(digests) == 1 else digest_of(sorted(digests) if files.kind == "dicom" else digests)


def _resolved(address: str) -> PurePosixPath:
    """A remote one starts with 's3:', and so is never under a local root."""
    return PurePosixPath(address if is_remote(address) else os.path.realpath(address))
