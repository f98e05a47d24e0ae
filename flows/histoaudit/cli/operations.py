"""The commands that only a gateway has: its operations, and deleting a slide."""

from pathlib import Path
from typing import Annotated

import typer

from histoaudit.cli.options import Archived, Out
from histoaudit.cli.server_option import open_gateway

app = typer.Typer(help="A gateway's long work. Needs --server.", no_args_is_help=True, rich_markup_mode=None)

Name = Annotated[str, typer.Argument(metavar="OPERATION", help="As 'operations list' shows it.")]


@app.command(name="list")
def list_() -> None:
    """Show your tenant's operations."""
    from histoaudit.cli.remote import words_of
    from histoaudit.v1.gateway_pb2 import OPERATION_STATE_RUNNING, OperationState

    with open_gateway() as gateway:
        found = {each.name: each.metadata for each in gateway.operations()}
    for name, each in found.items():
        state = words_of(OperationState.Name(each.state), "OPERATION_STATE_")
        step = f" ({each.step}, {each.step_share:.0%})" if each.step and each.state == OPERATION_STATE_RUNNING else ""
        print(f"{name}  {each.create_time.ToDatetime():%Y-%m-%d %H:%M} UTC  {each.method}  {state}{step}")
    if not found:
        print("There is no operation.")


@app.command()
def fetch(name: Name, out: Out) -> None:
    """Wait for an operation, and write its results."""
    from histoaudit.cli.display import ProgressBars
    from histoaudit.cli.remote import fetch_results

    with open_gateway() as gateway, ProgressBars() as bars:
        (operation := gateway.operation(name)).result(bars)
        written = fetch_results(gateway, operation, out)
    print(f"Wrote {len(written)} files to {out}.")


@app.command()
def cancel(name: Name) -> None:
    """Stop an operation's work."""
    with open_gateway() as gateway:
        gateway.operation(name).cancel()
    print(f"Asked {name} to stop.")


@app.command(name="delete")
def delete_operation(name: Name) -> None:
    """Delete an operation and its results."""
    with open_gateway() as gateway:
        gateway.operation(name).delete()
    print(f"Deleted {name}.")


def delete(
    slide: Annotated[str, typer.Argument(metavar="SLIDE", help="Your copy of a slide or file, or its SHA-256.")],
    annotation: Annotated[Path | None, typer.Option(metavar="FILE", help="Its outlines, to delete too.")] = None,
    archived: Archived = False,
) -> None:
    """Delete a slide from a gateway, with all that derives from it. Your own file stays. Needs --server."""
    import re

    from histoaudit.client.local_files import slide_files
    from histoaudit.client.transfers import checksum
    from histoaudit.v1 import gateway_pb2 as pb

    with open_gateway() as gateway:
        if archived:
            slides = [pb.Slide(archived=slide)]
        else:
            digests = [slide] if re.fullmatch("[0-9a-f]{64}", slide) else map(checksum, slide_files(slide).values())
            slides = [pb.Slide(files=[pb.File(sha256=each) for each in digests])]
        slides += [pb.Slide(files=[pb.File(sha256=checksum(annotation))])] if annotation else []
        done = [gateway.delete_slide(each) for each in slides]
    objects, operations = sum(each.deleted_objects for each in done), sum(len(each.deleted_operations) for each in done)
    print(
        f"Deleted {objects} stored objects and {operations} operations."
        if objects
        else "The gateway holds nothing of it."
    )
    for name in dict.fromkeys(name for each in done for name in each.kept_operations):
        print(f"{name} used it among other slides. Its report and tables stay until you delete that operation.")
