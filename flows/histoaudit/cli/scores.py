"""The scores command."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from histoaudit.cli.options import Out, Require, Share, enforce
from histoaudit.cli.server_option import has_server


def _column(meaning: str, *names: str) -> Any:
    return typer.Option(*names, metavar="COL", help=meaning)


def _table(meaning: str) -> Any:
    return typer.Option(metavar="TABLE", help=meaning)


def scores(
    table: Annotated[Path, typer.Argument(help="Scores of patients, slides, regions or tiles: CSV, TSV or Parquet.")],
    patient: Annotated[str, _column("The patient's identifier.")],
    label: Annotated[str, _column("The true class.")],
    score: Annotated[str, _column("The model's score.")],
    out: Out,
    positive: Annotated[str | None, typer.Option(metavar="VALUE", help="The positive class, unless it is 1.")] = None,
    negative: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The negative class, if not all the rest.")
    ] = None,
    attribute: Annotated[list[str] | None, _column("What the model must not depend on. Repeatable.")] = None,
    explains: Annotated[list[str] | None, _column("Reported, but never held against the model. Repeatable.")] = None,
    slide: Annotated[str | None, _column("The slide, where patients have several.")] = None,
    fold: Annotated[str | None, _column("The cross-validation fold that held the patient out.")] = None,
    cohort: Annotated[str | None, _column("Empty or 'internal', or the name of an external cohort.")] = None,
    region_truth: Annotated[str | None, _column("Each region's own class, such as by microdissection.")] = None,
    region: Annotated[str | None, _column("The region, if several rows make one.")] = None,
    join: Annotated[Path | None, _table("Clinical columns, by patient.")] = None,
    join_on: Annotated[str | None, _column("The joined table's patient column, if it has another name.")] = None,
    external: Annotated[list[Path] | None, _table("An external cohort with the same columns. Repeatable.")] = None,
    trained_on: Annotated[Path | None, _table("The training patients, in the patient column.")] = None,
    label_error: Annotated[float, typer.Option(help="The share of labels thought to be wrong.")] = 0.0,
    lower_is_positive: Annotated[
        bool, typer.Option("--lower-is-positive", help="A lower score means the positive class.")
    ] = False,
    aggregate: Annotated[
        Literal["median", "mean", "max"], typer.Option(help="From rows to a slide, and slides to a patient.")
    ] = "median",
    threshold: Annotated[float | None, typer.Option(help="The score from which you call a case positive.")] = None,
    useful_auroc: Annotated[float | None, typer.Option(help="The AUROC from which a model is useful [0.60].")] = None,
    pass_skill_lost: Annotated[
        float | None, typer.Option(help="The most skill that a passing check loses [0.25].")
    ] = None,
    fail_skill_lost: Annotated[
        float | None, typer.Option(help="The least skill that a failing check loses [0.50].")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the permutations of the leak test.")] = 0,
    require: Require = None,
    share: Share = False,
) -> None:
    """Audit a table of scores from any model. Needs no slides and no torch."""
    from histoaudit.api import audit_scores
    from histoaudit.cli import remote
    from histoaudit.cli.display import print_scores

    judgements = {"useful_auroc": useful_auroc, "pass_skill_lost": pass_skill_lost, "fail_skill_lost": fail_skill_lost}
    audit = (remote.audit_scores if has_server() else audit_scores)(
        table,
        patient=patient,
        label=label,
        score=score,
        attributes=attribute or (),
        explains=explains or (),
        positive=positive,
        negative=negative,
        slide=slide,
        fold=fold,
        cohort=cohort,
        region=region,
        region_truth=region_truth,
        join=join,
        join_on=join_on,
        external=external or (),
        trained_on=trained_on,
        label_error=label_error,
        lower_is_positive=lower_is_positive,
        aggregate=aggregate,
        threshold=threshold,
        thresholds={name: value for name, value in judgements.items() if value is not None},
        seed=seed,
        out=out,
        share=share,
    )
    print_scores(audit, out / "report.html")
    enforce(require, [audit.verdict])
