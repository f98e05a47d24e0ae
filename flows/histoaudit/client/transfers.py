"""Files to the gateway and back, a piece at a time and checked against their checksums."""

import hashlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from histoaudit.client.connection import CALL_TIMEOUT_S, Connection
from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.files import atomic_write, file_sha256
from histoaudit.core.progress import OnProgress
from histoaudit.v1 import gateway_pb2 as pb

CHUNK_BYTES = 1 << 20
SLOWEST_BYTES_PER_S = 50_000


def checksum(path: Path) -> str:
    try:
        return file_sha256(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the file.", "unreadable_file") from None


def upload(connection: Connection, path: Path, on_progress: OnProgress) -> str:
    """Sends only what the gateway lacks, and returns the checksum that names the file there."""
    sha256, size_bytes = checksum(path), path.stat().st_size

    def messages(offset_bytes: int) -> Iterator[pb.UploadFileRequest]:
        yield pb.UploadFileRequest(sha256=sha256, size_bytes=size_bytes, offset_bytes=offset_bytes)
        with path.open("rb") as file:
            file.seek(offset_bytes)
            while data := file.read(CHUNK_BYTES):
                yield pb.UploadFileRequest(data=data)
                on_progress(file.tell(), size_bytes)

    def resume() -> pb.Upload:
        held = connection.call(connection.gateway.GetUpload, pb.GetUploadRequest(sha256=sha256)).upload
        if held.complete or held.stored_bytes > reached_bytes:
            return held  # progress earns new patience, so that hours on a poor line do not use it up
        return connection.gateway.UploadFile(messages(held.stored_bytes)).upload

    reached_bytes = 0
    while not (held := connection.persistently(resume)).complete:
        if held.stored_bytes <= reached_bytes:
            raise InputError(f"{path}: changed while it was being sent. Send it once it is whole.", "file_changed")
        reached_bytes = held.stored_bytes
    return sha256


def download(connection: Connection, operation: str, file: pb.ResultFile, path: Path) -> None:
    def attempt() -> None:
        request, digest = pb.FetchResultRequest(operation=operation, name=file.name), hashlib.sha256()
        timeout_s = CALL_TIMEOUT_S + file.size_bytes / SLOWEST_BYTES_PER_S  # ends a stall, but not a slow line
        with atomic_write(path) as written:
            for piece in connection.gateway.FetchResult(request, timeout_s):
                digest.update(piece.data)
                written.write(piece.data)
            if digest.hexdigest() != file.sha256:
                raise HistoauditError(f"{file.name}: arrived damaged. Fetch it again.", "damaged_download")

    connection.persistently(attempt)


def path_in(folder: Path, name: str) -> Path:
    """The gateway chooses the name, but never a place outside the folder."""
    parsed = PureWindowsPath(name)  # which knows both kinds of separator
    if parsed.anchor or ".." in parsed.parts or not parsed.parts:
        raise HistoauditError(f"The gateway names a result {name!r}, which is no file of {folder}.", "bad_result")
    return folder.joinpath(*parsed.parts)
