"""A small certificate authority for one deployment."""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from histoaudit.core.calls import ROLES, Caller, Role
from histoaudit.core.certificates import NAME, require_usable, serial_of, subject_of
from histoaudit.core.errors import InputError
from histoaudit.core.files import PRIVATE_FILE, PRIVATE_FOLDER, atomic_write, make_output_folder, require_file
from histoaudit.core.store import require_tenant
from histoaudit.core.tls import AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE

AUTHORITY_KEY_FILE = "ca.key"
AUTHORITY_DAYS = 3650
CERTIFICATE_DAYS = 365
CLOCK_SKEW = timedelta(minutes=5)
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
HOST_NAME = re.compile(r"(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")


class Authority:
    """Each `issue_*` writes a folder for HISTOAUDIT_TLS_DIR, and returns the certificate's serial number."""

    def __init__(self, folder: Path) -> None:
        for name in (AUTHORITY_FILE, AUTHORITY_KEY_FILE):
            require_file(folder / name)
        self._pem, key_pem = (folder / AUTHORITY_FILE).read_bytes(), (folder / AUTHORITY_KEY_FILE).read_bytes()
        require_usable(self._pem, key_pem, self._pem, folder)
        key = load_pem_private_key(key_pem, None)
        certificate = x509.load_pem_x509_certificate(self._pem)
        # Programs derive this from the key in different ways, and a verifier wants the authority's own.
        key_ids = [each.value for each in certificate.extensions if isinstance(each.value, x509.SubjectKeyIdentifier)]
        if not (isinstance(key, ec.EllipticCurvePrivateKey) and key_ids):
            raise InputError(f"{folder}: was not made by 'histoaudit certificates authority'. Make one.", "bad_tls")
        self._certificate, self._key = certificate, key
        self._key_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(key_ids[0])

    @classmethod
    def create(cls, folder: Path) -> Authority:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"histoaudit authority {secrets.token_hex(4)}")])
        certificate = _draft(name, key, AUTHORITY_DAYS, signs=True).issuer_name(name).sign(key, hashes.SHA256())
        _write(folder, {AUTHORITY_KEY_FILE: _key_pem(key), AUTHORITY_FILE: certificate.public_bytes(Encoding.PEM)})
        return cls(folder)

    def issue_service(
        self, out: Path, hosts: Sequence[str] = (), name: str = "histoaudit", days: int = CERTIFICATE_DAYS
    ) -> str:
        """For the deployment's own processes, as servers on `hosts` and loopback, and as callers of one another."""
        return self._issue(out, Caller(name, "service", ""), list(dict.fromkeys([*hosts, *LOOPBACK_HOSTS])), days)

    def issue_caller(self, out: Path, name: str, role: Role, tenant: str, days: int = CERTIFICATE_DAYS) -> str:
        if role == "service" or role not in ROLES:
            raise InputError("A caller's role is score, audit or administer.", "invalid_value", "role")
        require_tenant(tenant)
        return self._issue(out, Caller(name, role, tenant), [], days)

    def _issue(self, out: Path, holder: Caller, hosts: Sequence[str], days: int) -> str:
        if not NAME.fullmatch(holder.name):
            raise InputError("A name is up to 64 letters, digits, '.', '@', '-' and '_'.", "invalid_value", "name")
        days_left = (self._certificate.not_valid_after_utc - datetime.now(UTC)).days
        if not 1 <= days <= days_left:
            raise InputError(f"A certificate lasts 1 to {days_left} days, as the authority does.", "invalid_value")
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
        draft = (
            _draft(subject_of(holder), key, days, signs=False)
            .issuer_name(self._certificate.subject)
            .add_extension(self._key_id, critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if hosts:
            draft = draft.add_extension(x509.SubjectAlternativeName(map(_host_entry, hosts)), critical=False)
        certificate = draft.sign(self._key, hashes.SHA256())
        pem = certificate.public_bytes(Encoding.PEM)
        _write(out, {KEY_FILE: _key_pem(key), CERTIFICATE_FILE: pem, AUTHORITY_FILE: self._pem})
        return serial_of(certificate)


def _draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int, signs: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs,
        crl_sign=signs,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=signs, path_length=0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _host_entry(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if HOST_NAME.fullmatch(host):
            return x509.DNSName(host)
    raise InputError(f"'{host}' is not a host name or an IP address. Leave out any port.", "invalid_value", "host")


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _write(folder: Path, files: dict[str, bytes]) -> None:
    if taken := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]}: already exists, and is kept. Choose a new folder.", "bad_output")
    make_output_folder(folder, PRIVATE_FOLDER)
    for name, data in files.items():
        with atomic_write(folder / name, PRIVATE_FILE) as file:
            file.write(data)
