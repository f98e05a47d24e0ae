"""What a certificate says: its subject's CN is the caller's name, OU the role and O the tenant."""

import functools
import re
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import NameOID

from histoaudit.core.calls import ROLES, Caller
from histoaudit.core.errors import InputError, UnauthenticatedError
from histoaudit.core.store import TENANT

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
SUBJECT = (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.ORGANIZATION_NAME)


def subject_of(caller: Caller) -> x509.Name:
    values = (caller.name, caller.role, caller.tenant)
    return x509.Name([x509.NameAttribute(oid, value) for oid, value in zip(SUBJECT, values, strict=True) if value])


def serial_of(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:x}"


def caller_in(verified_pem: bytes, revoked_serials: Collection[str] = ()) -> Caller:
    """Asked on every call, since a connection may outlast the certificate that it began with."""
    certificate = _parsed(verified_pem)
    if serial_of(certificate) in revoked_serials:
        raise UnauthenticatedError("The certificate was revoked. Ask for a new one.", "certificate_revoked")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise UnauthenticatedError("The certificate has expired. Ask for a new one.", "certificate_expired")
    # Joined, so that a part that is given twice matches nothing.
    name, role, tenant = (
        " ".join(str(each.value) for each in certificate.subject.get_attributes_for_oid(oid)) for oid in SUBJECT
    )
    if NAME.fullmatch(name) and role in ROLES and (role == "service" or TENANT.fullmatch(tenant)):
        return Caller(name, role, "" if role == "service" else tenant)
    raise UnauthenticatedError(
        "The certificate's subject must have one name (CN), one role (OU: score, audit or administer) and one "
        "tenant (O). Ask for a new one.",
        "certificate_without_identity",
    )


def require_usable(certificate_pem: bytes, key_pem: bytes, authority_pem: bytes, folder: Path) -> None:
    """gRPC would say only that it cannot connect."""
    try:
        certificate, key = _parsed(certificate_pem), load_pem_private_key(key_pem, None)
        x509.load_pem_x509_certificates(authority_pem)
    except ValueError, TypeError:
        problem = "holds a file that is not PEM, or a key with a password"
    else:
        if key.public_key() != certificate.public_key():
            problem = "holds a key that is not the certificate's"
        elif certificate.not_valid_after_utc < datetime.now(UTC):
            problem = f"holds a certificate that expired on {certificate.not_valid_after_utc:%Y-%m-%d}"
        else:
            return
    raise InputError(f"{folder}: {problem}. Issue a new one with 'histoaudit certificates'.", "bad_tls")


@functools.lru_cache(1024)
def _parsed(pem: bytes) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem)
