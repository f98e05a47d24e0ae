"""One request's uploaded files as a folder, at the address upload://KEY_OF_ITS_LISTING/NAME."""

import errno
import functools
from collections import defaultdict
from collections.abc import Iterator

from histoaudit.core.blobs import open_blobs
from histoaudit.core.places import UPLOAD_SCHEME, Entry
from histoaudit.core.remote_place import RemotePlace
from histoaudit.core.schema import Schema
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store
from histoaudit.core.uploads import read_upload

LISTING_ENDING = ".json"


class ListedFile(Schema):
    sha256: str
    size_bytes: int


class Listing(Schema):
    files: dict[str, ListedFile]  # by name


class UploadPlace(RemotePlace):
    """A file's version is its checksum."""

    def __init__(self, address: str, settings: Settings) -> None:
        key = address.removeprefix(UPLOAD_SCHEME).partition(LISTING_ENDING)[0] + LISTING_ENDING
        self._store, self._folders = _opened(key, settings)

    def entry(self, address: str) -> Entry:
        if found := self._folders.get(address.rpartition("/")[0], {}).get(address):
            return found
        raise FileNotFoundError(errno.ENOENT, "no such upload")

    def listing(self, folder: str, most: int) -> list[Entry]:
        return list(self._folders.get(folder, {}).values())[:most]

    def chunks(self, file: Entry, offset: int = 0, length: int = 0) -> Iterator[bytes]:
        return read_upload(self._store, file.version, offset, length)


@functools.lru_cache(8)  # a study asks once for each of its slides
def _opened(key: str, settings: Settings) -> tuple[Store, dict[str, dict[str, Entry]]]:
    store, root = Store(open_blobs(settings), key.partition("/")[0]), UPLOAD_SCHEME + key
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, file in store.get_json(key, Listing).files.items():
        entry = Entry(f"{root}/{name}", False, file.size_bytes, file.sha256)
        while entry.address != root:
            parent = entry.address.rpartition("/")[0]
            folders[parent][entry.address] = entry
            entry = Entry(parent, is_folder=True)
    return store, dict(folders)
