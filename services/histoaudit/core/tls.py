"""The folder that holds one party's certificate. It is laid out like a Kubernetes TLS secret."""

from dataclasses import dataclass, field
from pathlib import Path

from histoaudit.core.errors import InputError

AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"


@dataclass(frozen=True)
class Credentials:
    """PEM text."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)


def read_credentials(folder: Path) -> Credentials:
    from histoaudit.core.certificates import require_usable  # a run without TLS is spared the import

    try:
        found = Credentials(*((folder / name).read_bytes() for name in (AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE)))
    except OSError as error:
        raise InputError(
            f"{error.filename}: cannot be read ({error.strerror}). Name a folder that holds {AUTHORITY_FILE}, "
            f"{CERTIFICATE_FILE} and {KEY_FILE}, as 'histoaudit certificates' writes them.",
            "bad_tls",
        ) from None
    require_usable(found.certificate, found.key, found.authority, folder)
    return found
