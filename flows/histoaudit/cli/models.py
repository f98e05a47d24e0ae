"""The commands that keep audited models, and score new slides with them."""

import functools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from histoaudit.cli.options import Archived, Out
from histoaudit.cli.server_option import has_server, open_gateway, require_no_server
from histoaudit.cli.viewing import RunFolder
from histoaudit.core.errors import InputError

if TYPE_CHECKING:
    from histoaudit.api.predicting import PredictedFile

MAX_SLIDES_SHOWN = 50

app = typer.Typer(help="Keep audited models under a name.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def register(
    folder: RunFolder,
    name: Annotated[str, typer.Option(help="What to call it.")],
    task: Annotated[str | None, typer.Option(help="Needed if the run has several.")] = None,
    model: Annotated[str | None, typer.Option(help="Needed if the task has several.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace another model of that name.")] = False,
) -> None:
    """Keep one model of a finished run, with its audit."""
    from histoaudit.api import register_model
    from histoaudit.cli import remote

    if has_server():
        print(f"Registered {remote.described(remote.register_model(folder, name, task, model, replace))}")
        return
    kept = register_model(folder, name=name, task=task, model=model, replace=replace)
    print(f"Registered {kept.name}: {kept.audit.verdict.replace('_', ' ')}. {kept.audit.reason}\n{kept.scope}")
    if kept.code_sha256:
        print("It is code, which will run whenever it scores a slide.")


@app.command(name="list")
def list_() -> None:
    """Show the registered models and their verdicts."""
    from histoaudit.api import list_models
    from histoaudit.cli.remote import described

    if has_server():
        with open_gateway() as gateway:
            lines = list(map(described, gateway.list_models()))
    else:
        lines = [f"{each.name}: {each.audit.verdict.replace('_', ' ')}. {each.scope}" for each in list_models()]
    print("\n".join(lines) or "No model is registered.")


@app.command()
def remove(name: Annotated[str, typer.Argument(help="A registered model.")]) -> None:
    """Take a model out of the registry."""
    from histoaudit.api import remove_model

    require_no_server("models remove")
    remove_model(name)
    print("Removed. 'histoaudit gc' removes its weights, unless a run needs them.")


@app.command()
def allow(
    name: Annotated[str, typer.Argument(help="A registered model.")],
    scoring: Annotated[
        bool, typer.Option("--scoring", help="It may score though deceptive, not predictive or unaudited.")
    ] = False,
    heatmaps: Annotated[
        bool, typer.Option("--heatmaps", help="It may give heatmaps though not shown to localise.")
    ] = False,
    reason: Annotated[str, typer.Option(help="Why. Its predictions repeat this.")] = "",
) -> None:
    """Set what a gateway lets a model do in spite of its audit; with no option, nothing. Needs --server."""
    from histoaudit.cli.remote import described
    from histoaudit.v1.gateway_pb2 import Allowance

    if reason and not (scoring or heatmaps):
        raise InputError("Say what is allowed: --scoring, --heatmaps or both.", "invalid_value")
    with open_gateway() as gateway:
        print(described(gateway.allow_model(name, Allowance(scoring=scoring, heatmaps=heatmaps, reason=reason))))


@app.command()
def export(
    name: Annotated[str, typer.Argument(help="A registered model.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for TorchServe to run in.")] = Path("torchserve"),
) -> None:
    """Write a registered model as a TorchServe archive (.mar), beside a configuration that loads it."""
    from histoaudit.api import export_model

    require_no_server("'models export'")
    archive, folder = export_model(name, out), shlex.quote(str(out.absolute()))
    print(f"Wrote {archive}.")
    print(f"To serve it: cd {folder} && torchserve --start --ncs --ts-config config.properties")
    print(f"To score through it: export HISTOAUDIT_TORCHSERVE={folder}")


def _predictor(archived: bool) -> Callable[..., list[PredictedFile]]:
    """Each way is spared the other's imports."""
    if archived or has_server():
        from histoaudit.cli import remote

        return functools.partial(remote.predict, archived=archived)
    from histoaudit import api

    return api.predict


def predict(
    slides: Annotated[list[str], typer.Argument(metavar="SLIDE...", help="Slides or images; local or s3://.")],
    model: Annotated[str, typer.Option(metavar="NAME", help="A registered model.")],
    out: Out,
    slide_mpp: Annotated[
        float | None, typer.Option(help="Microns per pixel of the slides; overrides the files.")
    ] = None,
    annotation: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Each slide's outlines, if the task had 'within'.")
    ] = None,
    all_tissue: Annotated[bool, typer.Option("--all-tissue", help="Score beyond the task's outlines.")] = False,
    archived: Archived = False,
) -> None:
    """Score new slides with a registered model, and write their scores and heatmaps."""
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        done = _predictor(archived)(
            slides,
            out,
            model=model,
            slide_mpp=slide_mpp,
            annotations=annotation or (),
            all_tissue=all_tissue,
            monitor=bars,
        )
    for each in done[:MAX_SLIDES_SHOWN]:
        found = each.prediction
        call = f"{found.call} (probability {found.probability:.2f}); " if found.call else ""
        print(f"{each.slide}: {call}{found.positive_share:.0%} of {found.tiles} tiles are called positive.")
    found = done[0].prediction
    print(f"\nThe model is {found.verdict.replace('_', ' ')}. {found.reason}\nScope: {found.scope}")
    print(f"Scores and heatmaps: {out}")
