"""Servers whose certificates come from an organisation's own authority."""

import datetime
import http.server
import ipaddress
import threading

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from histoaudit.core.errors import HistoauditError, InputError
from histoaudit.core.kubernetes import Secret
from histoaudit.core.settings import Settings
from histoaudit.core.store import Store


def issue(name, extension, issuer=None):
    """With no key usage or key identifiers, as a plain `openssl req` gives."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    signing_key, signer = issuer or (key, None)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(
        signer.subject if signer else subject, subject, key.public_key(), x509.random_serial_number()
    )
    builder = builder.not_valid_before(now - day).not_valid_after(now + day).add_extension(extension, critical=False)
    return key, builder.sign(signing_key, hashes.SHA256())


def pem(certificate):
    return certificate.public_bytes(serialization.Encoding.PEM)


def authority():
    return issue("authority", x509.BasicConstraints(True, None))


class HoldsASecret(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", len(body := b'{"data": {"tls.crt": ""}}'))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def port(tmp_path):
    """Its authority is in ca.crt."""
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    key, certificate = issue("server", loopback, issuer := authority())
    plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (tmp_path / "ca.crt").write_bytes(pem(issuer[1]))
    (tmp_path / "server.pem").write_bytes(key.private_bytes(*plain) + pem(certificate))
    with http.server.HTTPSServer(("127.0.0.1", 0), HoldsASecret, certfile=tmp_path / "server.pem") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_a_cluster_is_trusted_by_its_own_plain_authority_and_by_no_other(port, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
    for name in ("token", "namespace"):
        (tmp_path / name).write_text(name)

    assert Secret("own", tmp_path).holds("tls.crt")

    (tmp_path / "ca.crt").write_bytes(pem(authority()[1]))
    with pytest.raises(HistoauditError, match="CERTIFICATE_VERIFY_FAILED"):
        Secret("own", tmp_path).holds("tls.crt")


def test_a_refused_certificate_of_the_store_is_named_and_is_no_outage(port):
    s3 = {"s3_endpoint": f"https://127.0.0.1:{port}", "s3_access_key": "a", "s3_secret_key": "b"}

    with pytest.raises(InputError, match=r"certificate was refused.*local issuer.*SSL_CERT_FILE"):
        Store.open(Settings(store="s3://bucket", **s3)).put(b"x", "bin")
