"""Which files make up the slide at an address."""

import os
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from histoaudit.core.errors import SlideError
from histoaudit.core.places import Address, Entry, Place, is_remote, place_of
from histoaudit.core.schema import Schema
from histoaudit.core.settings import Settings

MAX_SLIDE_BYTES = 256 << 30
MAX_FOLDER_FILES = 100_000
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
NOTE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".xml", ".md", ".log", ".db", ".ini")  # Thumbs.db, desktop.ini
NEVER_DICOM_SUFFIXES = (*IMAGE_SUFFIXES, *NOTE_SUFFIXES, ".svs", ".ndpi", ".scn", ".bif", ".mrxs", ".vms", ".vmu")
DICOM_MAGIC = slice(128, 132)
SERIES_TAG = 0x0020_000E
FOLDERS_REMEMBERED = 16

Kind = Literal["file", "dicom", "tiles"]
_indexing = threading.Lock()
_indexed: dict[str, tuple[object, dict[str, list[str]]]] = {}  # by folder: its state, and each series' files


class KnownDigest(Schema):
    """Spares hashing a large slide again."""

    sha256: str


@dataclass(frozen=True)
class SlideFiles:
    kind: Kind
    identity: str  # equal for two addresses of one slide
    parts: tuple[Entry, ...]  # the first is the one to open
    place: Place

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    def link_targets(self) -> list[str]:
        return [os.path.realpath(part.address) for part in self.parts if part.is_link]


def find_slide(address: Address, settings: Settings | None = None) -> SlideFiles:
    """Messages name no slide: the caller knows which it asked for."""
    place = place_of(address, settings)
    with reading():
        entry = place.entry(os.fspath(address).rstrip("/") if is_remote(address) else os.path.realpath(address))
        files = _in_folder(place, entry) if entry.is_folder else _around(place, entry)
    if files.size_bytes > MAX_SLIDE_BYTES:
        raise SlideError(f"is over the limit of {MAX_SLIDE_BYTES >> 30} GiB. Compress or crop it.", "too_large")
    return files


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SlideError("no such file. Check the path.", "missing_file") from None
    except OSError as error:
        raise SlideError(f"cannot be read ({error.strerror}). Check the file.", "unreadable_slide") from None


def _around(place: Place, file: Entry) -> SlideFiles:
    folder, stem = file.address.rpartition("/")[0], Path(file.name).stem
    companions = []
    if series := _series_of(place, file):
        parts = tuple(map(place.entry, _series_members(place, folder, series)))
        return SlideFiles("dicom", series, parts or (file,), place)
    if file.suffix == ".mrxs":
        with suppress(FileNotFoundError):
            companions = _listing(place, f"{folder}/{stem}")
        if not companions:
            raise SlideError("lacks the folder of the same name that holds its pixels. Copy both.", "unreadable_slide")
    elif file.suffix in (".vms", ".vmu"):
        companions = [each for each in _listing(place, folder) if each.name.startswith(stem) and each != file]
    return SlideFiles("file", file.address, (file, *(each for each in companions if not each.is_folder)), place)


def _in_folder(place: Place, folder: Entry) -> SlideFiles:
    """One DICOM series, or tiles. Whatever else might be a tile is refused, not passed over."""
    found = [each for each in _listing(place, folder.address) if each.suffix not in NOTE_SUFFIXES]
    found = [each for each in found if each.name != "DICOMDIR"]
    if inner := next((each for each in found if each.is_folder), None):
        raise SlideError(
            f"is a folder that holds the folder '{inner.name}'. Name the folder that holds one slide's tiles.",
            "not_a_slide",
        )
    series = {_series_of(place, each) for each in found}
    if len(series - {None}) > 1:
        raise SlideError("is a folder of several DICOM series. Name one file of each, a row each.", "not_a_slide")
    if len(series) == 1 and (only := series.pop()):
        return SlideFiles("dicom", only, tuple(found), place)
    if other := next((each for each in found if each.suffix not in IMAGE_SUFFIXES), None):
        raise SlideError(
            f"is a folder that holds '{other.name}', which is no PNG, JPEG or TIFF tile. Move that out or, if it is a "
            "slide, name it.",
            "not_a_slide",
        )
    if not found:
        raise SlideError("is a folder with no tiles in it. Check the path.", "no_tiles")
    return SlideFiles("tiles", folder.address, tuple(found), place)


def _listing(place: Place, folder: str) -> list[Entry]:
    """In the order of the names, with 2 before 10. Hidden files are the operating system's."""
    found = place.listing(folder, MAX_FOLDER_FILES + 1)
    if len(found) > MAX_FOLDER_FILES:
        raise SlideError(f"has a folder of over {MAX_FOLDER_FILES:,} files, the limit. Split it.", "too_large")
    shown = [each for each in found if not each.name.startswith(".")]
    return sorted(shown, key=lambda each: (re.sub(r"\d+", lambda run: run[0].zfill(20), each.name), each.name))


def _series_members(place: Place, folder: str, series: str) -> list[str]:
    """A folder is indexed once while its names stay the same: an archive's export puts thousands of slides in one."""
    state = frozenset(place.listing(folder, MAX_FOLDER_FILES + 1) if is_remote(folder) else os.listdir(folder))  # noqa: PTH208
    with _indexing:
        known_state, members = _indexed.get(folder, (None, {}))
        if state != known_state or series not in members:
            members = {}
            for file in _listing(place, folder):
                if file.version and not file.is_folder and (own := _series_of(place, file)):
                    members.setdefault(own, []).append(file.address)
            if len(_indexed) == FOLDERS_REMEMBERED:
                _indexed.clear()
            _indexed[folder] = state, members
    return members.get(series, [])


def _series_of(place: Place, file: Entry) -> str | None:
    """The file's DICOM series, if it has one."""
    if file.suffix in NEVER_DICOM_SUFFIXES:
        return None
    with place.open(file) as stream:
        if stream.read(DICOM_MAGIC.stop)[DICOM_MAGIC] != b"DICM":
            return None
        from pydicom.errors import BytesLengthException, InvalidDicomError
        from pydicom.filereader import read_partial

        stream.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                header = read_partial(stream, lambda tag, *_: tag > SERIES_TAG, defer_size=1024)
                return str(header.get("SeriesInstanceUID") or "") or None
        except InvalidDicomError, BytesLengthException, struct.error, OSError, EOFError, ValueError, RuntimeError:
            return None
