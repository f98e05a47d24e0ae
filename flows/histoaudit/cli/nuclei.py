"""`histoaudit nuclei`."""

from pathlib import Path
from typing import Annotated

import typer

from histoaudit.cli.options import Out
from histoaudit.core.errors import InputError

app = typer.Typer(
    help="Segment nuclei, and train and evaluate segmenters.", no_args_is_help=True, rich_markup_mode=None
)

MODELS = "watershed, hovernet_fast-pannuke, a HoVer-Net checkpoint, or a file from 'nuclei train'"
NUMBERS = "names of type numbers 1, 2, ..., with commas, or 'pannuke'"
Model = Annotated[str, typer.Option(metavar="M", help=f"The segmenter: {MODELS}.")]
ModelTypes = Annotated[str, typer.Option(metavar="NAMES", help=f"For a HoVer-Net checkpoint: {NUMBERS}.")]
Tables = Annotated[list[Path], typer.Argument(metavar="TABLE...", help="Columns: file, mpp, instances, types, split.")]
Types = Annotated[str, typer.Option(metavar="NAMES", help=f"For the tables' files: {NUMBERS}.")]
Rename = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Renames or merges a class of the files.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Only rows of this split, or 'all'.")]
FallbackMpp = Annotated[float | None, typer.Option(help="Microns per pixel of the rows whose 'mpp' is empty.")]


@app.command()
def segment(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="Plain images or whole slides; local or s3://.")
    ],
    out: Out,
    slide_mpp: Annotated[
        float | None, typer.Option(help="Microns per pixel of the images; overrides the files.")
    ] = None,
    model: Model = "watershed",
    model_types: ModelTypes = "",
) -> None:
    """Find the nuclei, and write a 16-bit PNG of instance numbers and QuPath's GeoJSON for each image."""
    from histoaudit.api import segment_nuclei
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        files = segment_nuclei(
            images, out, model=model, model_types=_names(model_types), slide_mpp=slide_mpp, monitor=bars
        )
    for file in files:
        typed = ", ".join(f"{count} {name}" for name, count in file.nuclei_by_type.most_common() if name)
        no_png = "" if file.instances else "; too many nuclei or pixels for a 16-bit PNG, so none was written"
        print(f"{file.outlines}: {file.nuclei_by_type.total()} nuclei ({typed or 'untyped'}){no_png}")


@app.command()
def train(
    tables: Tables,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The segmenter to write, as safetensors.")],
    types: Types = "",
    rename: Rename = None,
    teacher: Annotated[str | None, typer.Option(metavar="M", help=f"Segments images without nuclei: {MODELS}.")] = None,
    teacher_types: ModelTypes = "",
    split: Split = None,
    slide_mpp: FallbackMpp = None,
    mpp: Annotated[float | None, typer.Option(help="Microns per pixel that the network works at.")] = None,
    steps: Annotated[int | None, typer.Option(help="Batches to train for.")] = None,
    seed: int = 0,
    weights: Annotated[
        str | None, typer.Option(metavar="FILE", help="ResNet-18's ImageNet weights for use offline, or 'random'.")
    ] = None,
) -> None:
    """Train the light segmenter on marked nuclei, or on a teacher's. A TABLE may be a file from 'histoaudit tile'."""
    from histoaudit.api import train_segmenter
    from histoaudit.cli.display import ProgressBars

    with ProgressBars() as bars:
        card = train_segmenter(
            tables,
            out,
            types=_names(types),
            renamed=_pairs(rename),
            teacher=teacher,
            teacher_types=_names(teacher_types),
            split=split,
            slide_mpp=slide_mpp,
            mpp=mpp,
            steps=steps,
            seed=seed,
            weights=weights,
            monitor=bars,
        )
    trained_on = f"{card.training['nuclei']} nuclei in {card.training['images']} images"
    print(f"{out}: trained on {trained_on}; types: {', '.join(card.types) or 'none'}")


@app.command()
def evaluate(
    tables: Tables,
    model: Model = "watershed",
    model_types: ModelTypes = "",
    types: Types = "",
    rename: Rename = None,
    split: Split = None,
    slide_mpp: FallbackMpp = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write evaluation.json, by image.")] = None,
) -> None:
    """Measure Dice, AJI, PQ and F1 by type against marked nuclei."""
    from histoaudit.api import evaluate_segmenter
    from histoaudit.cli.display import ProgressBars
    from histoaudit.core.files import write_atomically
    from histoaudit.core.store import encode_json

    with ProgressBars() as bars:
        result = evaluate_segmenter(
            tables,
            model=model,
            model_types=_names(model_types),
            types=_names(types),
            renamed=_pairs(rename),
            split=split,
            slide_mpp=slide_mpp,
            monitor=bars,
        )
    print(f"{len(result.images)} images: {result.true_nuclei} true nuclei, {result.found_nuclei} found")
    print(f"Dice {result.dice:.3f}, AJI {result.aji:.3f}, PQ {result.pq:.3f}, detection F1 {result.detection_f1:.3f}")
    for row in result.types:
        matched = "" if row.f1_of_matched is None else f", {row.f1_of_matched:.3f} among matched nuclei"
        print(f"{row.type}: F1 {row.f1:.3f}{matched} ({row.true_nuclei} true, {row.found_nuclei} found)")
    if result.types and not any(row.true_nuclei and row.found_nuclei for row in result.types):
        print("The truth and the segmenter share no type's name. Match them with --rename OLD=NEW.")
    if out:
        write_atomically(out / "evaluation.json", encode_json(result, indent=2))


def _names(typed: str) -> list[str]:
    return typed.split(",") if typed else []


def _pairs(typed: list[str] | None) -> dict[str, str]:
    pairs = {old.strip(): new.strip() for old, _, new in (each.partition("=") for each in typed or ())}
    if not all(pairs) or not all(pairs.values()):
        raise InputError("Write each --rename as OLD=NEW.", "invalid_value")
    return pairs
