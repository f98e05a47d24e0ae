"""Mutual TLS, on loopback."""

import shutil
import ssl
import stat
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import grpc
import httpx
import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from typer.testing import CliRunner

from histoaudit.cli.main import app
from histoaudit.core import certificates as identities
from histoaudit.core.authority import Authority
from histoaudit.core.calls import Caller
from histoaudit.core.client import CHANNEL_OPTIONS, Client, open_channel, require_serving
from histoaudit.core.errors import DeniedError, InputError
from histoaudit.core.server import serving
from histoaudit.core.settings import load_settings
from histoaudit.core.statuses import error_of_call
from histoaudit.core.tls import read_credentials
from histoaudit.v1.tiling_pb2 import TileSlideRequest
from tests.support.certificates import Certificates
from tests.support.servers import free_port
from tests.support.toy_services import KINDS, TOY, Toy, Waiting, send, settings_in


@pytest.fixture(scope="module")
def issued(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@contextmanager
def secured(folder, tls_dir, **settings):
    toy = Toy(settings_in(folder, tls_dir=tls_dir, **settings), lambda: None)
    with serving({"toy": toy}, "127.0.0.1:0") as address:
        yield toy, address


def reason_refused(channel):
    with channel, pytest.raises(grpc.RpcError) as caught:
        send(channel)
    return error_of_call(caught.value, "toy").reason


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kind", KINDS)
def test_the_caller_is_who_the_certificate_says(kind, issued, tmp_path):
    with secured(tmp_path, issued.service) as (_, address):
        assert send(open_channel(address, issued.caller("audit", "north")), kind) == b"north-audit audit north"


def test_no_call_gets_in_without_a_certificate_of_this_authority(issued, tmp_path):
    stranger = Certificates(tmp_path / "other").caller("administer")
    shutil.copyfile(issued.service / "ca.crt", stranger / "ca.crt")
    trusting = grpc.ssl_channel_credentials((issued.service / "ca.crt").read_bytes())
    with secured(tmp_path, issued.service) as (toy, address):
        anonymous = grpc.secure_channel(address, trusting, CHANNEL_OPTIONS)
        reasons = set(map(reason_refused, (open_channel(address), anonymous, open_channel(address, stranger))))

    assert (reasons, toy.codes) == ({"service_unavailable"}, [])


def test_a_callers_certificate_cannot_stand_for_a_server(issued, tmp_path):
    issued.authority.issue_caller(tmp_path / "named", "localhost", "score", "local")
    with secured(tmp_path, tmp_path / "named") as (toy, address):
        reason = reason_refused(open_channel(address.replace("127.0.0.1", "localhost"), issued.caller("score")))

    assert (reason, toy.codes) == ("service_unavailable", [])


def test_a_revoked_certificate_is_refused_however_its_serial_is_written(issued, tmp_path, monkeypatch):
    lost = issued.caller("score")
    monkeypatch.setenv("HISTOAUDIT_REVOKED_CERTIFICATES", f"1f, 00:{issued.serials[lost].upper()}")
    with secured(tmp_path, issued.service) as (toy, address):
        assert reason_refused(open_channel(address, lost)) == "certificate_revoked"
        assert send(open_channel(address, issued.caller("audit")))
    assert toy.codes == ["UNAUTHENTICATED", "OK"]

    monkeypatch.setenv("HISTOAUDIT_REVOKED_CERTIFICATES", "the lost one")
    with pytest.raises(InputError, match="hexadecimal"):
        load_settings()


def test_a_connection_does_not_outlast_its_certificate(issued, tmp_path, monkeypatch):
    class NextYear(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=366)

    with secured(tmp_path, issued.service) as (_, address):
        assert send(channel := open_channel(address, issued.caller("score")))
        monkeypatch.setattr(identities, "datetime", NextYear)
        assert reason_refused(channel) == "certificate_expired"
    with pytest.raises(InputError, match="expired on"):
        read_credentials(issued.service)


@pytest.mark.parametrize("holder", [Caller("a", "score", ""), Caller("a", "root", "t"), Caller("a", "score", "../t")])
def test_a_certificate_without_a_role_and_tenant_is_refused(holder, issued, tmp_path):
    issued.authority._issue(tmp_path / "odd", holder, [], 1)
    with secured(tmp_path, issued.service) as (_, address):
        assert reason_refused(open_channel(address, tmp_path / "odd")) == "certificate_without_identity"


def test_an_inner_service_answers_only_the_deployment(issued, tmp_path):
    inner = Waiting(settings_in(tmp_path, tls_dir=issued.service))
    inner.release.set()
    with serving({"tiling": inner}, "127.0.0.1:0") as address:
        with Client({"tiling": address}, issued.caller("administer")) as client, pytest.raises(DeniedError):
            client.call(TileSlideRequest(tenant="local"))
        with Client({"tiling": address}, issued.service) as client:
            assert client.call(TileSlideRequest(tenant="north")).manifest.startswith("north/")
    assert inner.completed == 1


def test_the_health_port_needs_no_certificate_and_does_no_work(issued, tmp_path):
    listen = f"127.0.0.1:{free_port()}"
    with secured(tmp_path, issued.service, health_listen=listen), open_channel(listen) as channel:
        require_serving(channel, TOY, "toy")
        assert TOY in ProtoReflectionDescriptorDatabase(channel).get_services()
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            send(channel)


def test_metrics_need_a_certificate_once_the_server_has_one(issued, tmp_path):
    listen, own = f"127.0.0.1:{free_port()}", issued.caller("score")
    context = ssl.create_default_context(cafile=own / "ca.crt")
    with secured(tmp_path, issued.service, metrics_listen=listen):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"https://{listen}/metrics", verify=context, trust_env=False)
        context.load_cert_chain(own / "tls.crt", own / "tls.key")
        assert "histoaudit_ready" in httpx.get(f"https://{listen}/metrics", verify=context, trust_env=False).text


def test_a_socket_is_its_owners_alone(tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "g"
    with serving({"toy": Toy(settings_in(socket.parent), lambda: None)}, f"unix:{socket}"):
        assert mode_of(socket) == 0o600


def test_the_commands_issue_private_certificates_that_a_strict_verifier_accepts(tmp_path):
    authority = ["--authority", f"{tmp_path}/ca"]
    commands = (
        ["authority", f"{tmp_path}/ca"],
        ["service", *authority, "--out", f"{tmp_path}/server", "--host", "pathology.example.org"],
        ["caller", "pacs", *authority, "--out", f"{tmp_path}/pacs", "--role", "score", "--tenant", "north"],
    )
    outputs = [CliRunner().invoke(app, ["certificates", *each], catch_exceptions=False).output for each in commands]

    root, server, caller = (
        x509.load_pem_x509_certificate((tmp_path / name).read_bytes())
        for name in ("pacs/ca.crt", "server/tls.crt", "pacs/tls.crt")
    )
    verifier = PolicyBuilder().store(Store([root])).build_server_verifier(x509.DNSName("pathology.example.org"))
    assert verifier.verify(server, []) == [server, root]
    caller.verify_directly_issued_by(root)
    assert caller.subject.rfc4514_string() == "O=north,OU=score,CN=pacs"
    assert int(outputs[2].split()[-1], 16) == caller.serial_number
    assert {mode_of(path) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert [path.parent.name for path in tmp_path.rglob("ca.key")] == ["ca"]


def test_bad_requests_for_a_certificate_are_refused_and_nothing_is_overwritten(issued, tmp_path):
    key, authority = (issued.folder / "authority" / "ca.key").read_bytes(), issued.authority
    attempts = {
        "already exists": lambda: Authority.create(issued.folder / "authority"),
        "no such file": lambda: Authority(issued.service),
        "role is": lambda: authority.issue_caller(tmp_path, "a", "service", "t"),
        "A name is": lambda: authority.issue_caller(tmp_path, "a,OU=service", "score", "t"),
        "A tenant is": lambda: authority.issue_caller(tmp_path, "a", "score", "North"),
        "lasts 1 to": lambda: authority.issue_service(tmp_path, days=5000),
        "Leave out any port": lambda: authority.issue_service(tmp_path, ["example.org:443"]),
    }
    for message, attempt in attempts.items():
        with pytest.raises(InputError, match=message):
            attempt()

    assert ((issued.folder / "authority" / "ca.key").read_bytes(), list(tmp_path.iterdir())) == (key, [])


def test_a_broken_folder_of_certificates_says_what_is_wrong(issued, tmp_path):
    folder = shutil.copytree(issued.service, tmp_path / "tls")
    for key, message in ((issued.caller("score") / "tls.key", "not the certificate's"), (folder / "ca.crt", "not PEM")):
        shutil.copyfile(key, folder / "tls.key")
        with pytest.raises(InputError, match=message):
            read_credentials(folder)
    (folder / "tls.key").unlink()
    with pytest.raises(InputError, match=r"tls\.key: cannot be read"):
        read_credentials(folder)
