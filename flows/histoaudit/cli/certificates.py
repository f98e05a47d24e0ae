"""`histoaudit certificates`: the authority of one deployment, and what it issues."""

from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(help="Make the certificates for mutual TLS.", no_args_is_help=True, rich_markup_mode=None)

AuthorityFolder = Annotated[Path, typer.Option("--authority", metavar="DIR", help="The authority's folder.")]
NewFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder, for HISTOAUDIT_TLS_DIR.")]
Hosts = Annotated[
    list[str] | None, typer.Option(help="A name or IP address that callers use, besides loopback. Repeatable.")
]
Days = Annotated[int, typer.Option(help="How long it is valid.")]


@app.command()
def authority(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")]) -> None:
    """Make a certificate authority."""
    from histoaudit.core.authority import Authority

    Authority.create(folder)
    print(f"Wrote an authority to {folder}. Whoever has its ca.key can act as anyone: keep it off the servers.")


@app.command()
def service(
    authority: AuthorityFolder,
    out: NewFolder,
    host: Hosts = None,
    name: Annotated[str, typer.Option(help="Its name in logs.")] = "histoaudit",
    days: Days = 365,
) -> None:
    """Issue a certificate for the deployment's own processes. It reaches every tenant's data."""
    from histoaudit.core.authority import Authority

    _announce(out, Authority(authority).issue_service(out, host or [], name, days))


@app.command()
def secret(
    name: Annotated[str, typer.Argument(help="A Kubernetes secret in the pod's namespace.")],
    authority: AuthorityFolder,
    host: Hosts = None,
    days: Days = 365,
    account: Annotated[
        Path, typer.Option(metavar="DIR", help="The service account's token, ca.crt and namespace.")
    ] = Path("/var/run/secrets/kubernetes.io/serviceaccount"),
) -> None:
    """In a pod: issue the deployment's own certificate into a secret, unless that has one."""
    from tempfile import TemporaryDirectory

    from histoaudit.core.authority import Authority
    from histoaudit.core.kubernetes import Secret
    from histoaudit.core.tls import CERTIFICATE_FILE

    target = Secret(name, account)
    if target.holds(CERTIFICATE_FILE):
        print(f"The secret {name} has a certificate, which is kept.")
        return
    with TemporaryDirectory() as folder:
        serial = Authority(authority).issue_service(Path(folder), host or [], days=days)
        target.add({file.name: file.read_bytes() for file in Path(folder).iterdir()})
    _announce(f"the secret {name}", serial)


@app.command()
def caller(
    name: Annotated[str, typer.Argument(help="The person or system, as logs will name it.")],
    authority: AuthorityFolder,
    out: NewFolder,
    role: Annotated[Literal["score", "audit", "administer"], typer.Option(help="What it may do.")],
    tenant: Annotated[str, typer.Option(help="Whose data it sees.")] = "local",
    days: Days = 365,
) -> None:
    """Issue a certificate for a caller of the gateway."""
    from histoaudit.core.authority import Authority

    _announce(out, Authority(authority).issue_caller(out, name, role, tenant, days))


def _announce(out: Path | str, serial: str) -> None:
    print(f"Wrote {out}. To revoke it, add its serial number to HISTOAUDIT_REVOKED_CERTIFICATES: {serial}")
