"""The equivalents of the paper's figures."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit

from histoaudit.core.nuclei import FeatureSource, type_colour
from histoaudit.core.paper import PaperClaim, PaperTask
from histoaudit.core.provenance import Split
from histoaudit.core.results import INTERNAL
from histoaudit.report.display_items import Drawn, network_name
from histoaudit.report.drawing import NEGATIVE, POSITIVE, SCORE_COLOURS, SERIES, draw
from histoaudit.report.figures import TileExhibit
from histoaudit.report.paper_tables import INTERVALS, METRICS, metric_rows

WIDTH_IN = 9.0
ROLE_GREYS = {"training": "0.85", "validation": "0.55", "test": "0.15"}


class Figured(NamedTuple):
    title: str
    caption: str
    data: pd.DataFrame
    drawn: Drawn


@dataclass(frozen=True)
class SlideMap:
    """Positions are in level-0 pixels."""

    name: str
    cohort: str
    thumbnail: bytes  # covers exactly the tile grid
    grid_shape: tuple[int, int]
    side_px: int
    mpp: float
    tiles: pd.DataFrame  # x, y, score, and label: 1, 0, or negative for none
    outlines: list[NDArray[Any]]
    regions: pd.DataFrame  # x, y, width, height, truth and score

    def show(self, axes: Axes, title: str, shares: NDArray[Any] | None = None, opacity: float = 1.0) -> None:
        """The tissue and its outlines, under a value from 0 to 1 for each tile."""
        extent = 0, self.grid_shape[1] * self.side_px, self.grid_shape[0] * self.side_px, 0
        image = Image.open(io.BytesIO(self.thumbnail))
        axes.imshow(image if shares is None else image.convert("L").convert("RGB"), extent=extent)
        if shares is not None:
            grid = np.full(self.grid_shape, np.nan)
            grid[self.tiles["y"] // self.side_px, self.tiles["x"] // self.side_px] = shares
            axes.imshow(grid, SCORE_COLOURS, vmin=0, vmax=1, extent=extent, interpolation="nearest", alpha=opacity)
        axes.add_collection(LineCollection(self.outlines, colors="black", linewidths=1), autolim=False)
        axes.set(title=title, xticks=[], yticks=[], frame_on=False)
        _scale_bar(axes, extent[1] * self.mpp)

    def show_regions(self, axes: Axes, positive: pd.Series[bool]) -> None:
        for (x, y, width, height), is_positive in zip(
            self.regions[["x", "y", "width", "height"]].to_numpy(), positive, strict=True
        ):
            axes.add_patch(Rectangle((x, y), width, height, **_class_style(is_positive)))


@dataclass(frozen=True)
class PaperExhibits:
    """Of a task's featured model."""

    slides: list[SlideMap]
    tiles: list[TileExhibit]
    tile_facts: pd.DataFrame
    tile_side_um: float
    masks: FeatureSource


def design(tasks: Sequence[tuple[PaperClaim, Split, SlideMap]]) -> Figured:
    data = pd.DataFrame(
        {"task": claim.task, "fold": number, **fold.model_dump()}
        for claim, split, _ in tasks
        for number, fold in enumerate(split.folds, start=1)
    )

    def paint(figure: Figure) -> None:
        panels = figure.subplots(2, len(tasks), squeeze=False)
        for (above, below), (claim, _, slide) in zip(panels.T, tasks, strict=True):
            labels = slide.tiles["label"].to_numpy(float)
            slide.show(
                above,
                f"{claim.task}\n" + textwrap.fill(f"{claim.positive} (orange) against {claim.negative} (blue)", 44),
                np.where(labels < 0, np.nan, labels),
                0.6,
            )
            for x, y, width, height in slide.regions[["x", "y", "width", "height"]].to_numpy():
                above.add_patch(Rectangle((x, y), width, height, fill=False, edgecolor="white", linewidth=1.5))
            folds, left = data[data["task"] == claim.task], np.zeros(1)
            for role, grey in ROLE_GREYS.items():
                bars = below.barh(folds["fold"], folds[role], left=left, color=grey)
                below.bar_label(bars, label_type="center", size=7, color="white" if role == "test" else "black")
                left = left + folds[role].to_numpy()
            below.set(xlabel="Slides", ylabel="Fold", yticks=folds["fold"], ylim=(len(folds) + 0.6, 0.4))
        handles = [Patch(color=grey, label=role.capitalize()) for role, grey in ROLE_GREYS.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))

    caption = (
        "Above: how a slide's tiles are labelled in each task, with outlines in black and sequenced regions in white. "
        "Below: the slides of each fold. No patient is in two parts of one fold."
    )
    return Figured("The tasks and their folds", caption, data, draw(paint, 3.2 * len(tasks) + 0.5, 5))


def localisation(task: PaperTask, slides: Sequence[SlideMap]) -> Figured:
    claim = task.claim

    def paint(figure: Figure) -> None:
        panels = figure.subplots(len(slides), 3, squeeze=False)
        for (truth, called, heat), slide in zip(panels, slides, strict=True):
            slide.show(truth, "Sequenced")
            slide.show_regions(truth, slide.regions["truth"] == 1)
            slide.show(called, "Predicted")
            slide.show_regions(called, slide.regions["score"] >= 0)
            slide.show(
                heat,
                f"Tiles (the slide scores {expit(slide.tiles['score'].median()):.2f})",
                expit(slide.tiles["score"].to_numpy()),
            )
            truth.set_ylabel(f"{claim.positive if slide.tiles['label'].max() == 1 else claim.negative} slide")
        names = {True: claim.positive, False: f"No {claim.positive}"}
        figure.legend(
            handles=[Patch(**_class_style(side), label=name) for side, name in names.items()],
            loc="outside lower center",
            ncols=2,
        )
        _score_bar(figure, panels, claim)

    caption = (
        f"Each region's sequenced class, the call of {network_name(task.featured_model)} on it, and the scores of all "
        f"tiles. The slides ({', '.join(slide.name for slide in slides)}) were chosen by their labels alone."
    )
    data = pd.concat([slide.regions.assign(slide=slide.name) for slide in slides])
    return Figured(
        "Sequenced regions against predictions", caption, data, draw(paint, WIDTH_IN, 2.3 * len(slides) + 0.5)
    )


def heatmaps(task: PaperTask, slides: Sequence[SlideMap]) -> Figured:
    def paint(figure: Figure) -> None:
        panels = figure.subplots(len(slides), 2, squeeze=False)
        for (tissue, heat), slide in zip(panels, slides, strict=True):
            slide.show(tissue, f"Tissue ({slide.cohort})")
            slide.show(heat, "Score", expit(slide.tiles["score"].to_numpy()))
        _score_bar(figure, panels, task.claim)

    caption = (
        f"The scores of {network_name(task.featured_model)} on slides that it never saw, with the outlines "
        f"in black. The slides ({', '.join(slide.name for slide in slides)}) were chosen by their labels alone."
    )
    data = pd.concat([slide.tiles.assign(slide=slide.name) for slide in slides])
    data["label"] = data["label"].astype("Int8").where(data["label"] >= 0)
    return Figured("Heatmaps", caption, data, draw(paint, WIDTH_IN, 2.6 * len(slides)))


def confident_tiles(task: PaperTask, shown: PaperExhibits) -> Figured:
    tiles, masks = shown.tiles, shown.masks
    rows: dict[str, Callable[[TileExhibit], Image.Image]] = {
        "Tile": TileExhibit.picture,
        "Saliency": TileExhibit.salient,
    }
    if has_masks := all(tile.nuclei for tile in tiles):
        rows[masks.subject.capitalize()] = lambda tile: tile.outlined(tile.picture())
    key = [
        Patch(facecolor=f"#{bytes(type_colour(number)).hex()}", edgecolor="0.3", label=name)
        for number, name in enumerate(masks.types if has_masks else (), start=1)
    ]

    def paint(figure: Figure) -> None:
        panels = figure.subplots(len(rows), len(tiles), squeeze=False)
        for row, (name, picture) in zip(panels, rows.items(), strict=True):
            row[0].set_ylabel(name)
            for axes, tile in zip(row, tiles, strict=True):
                axes.imshow(picture(tile))
                axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, tile in zip(panels[0], tiles, strict=True):
            name = task.claim.positive if tile.is_positive else task.claim.negative
            axes.set_title(f"{textwrap.fill(name, 20, max_lines=2)}\nscore {tile.probability:.3f}")
        _scale_bar(panels[0, 0], shown.tile_side_um)
        if key:
            figure.legend(handles=key, loc="outside lower center", ncols=min(len(key), len(tiles)))

    caption = (
        f"The held-out tiles of each class that {network_name(task.featured_model)} is surest of, one a patient, with "
        f"their labels and their scores for {task.claim.positive}. Yellow is Guided Grad-CAM, for the class called."
    )
    if has_masks:
        caption += f" The {masks.subject} are from {masks.origin}."
    height_in = 1.5 * len(rows) + 0.4 + 0.25 * math.ceil(len(key) / len(tiles))
    return Figured("What the model looks at", caption, shown.tile_facts, draw(paint, 1.5 * len(tiles) + 0.3, height_in))


def slides_against_regions(task: PaperTask) -> Figured:
    data = metric_rows(task, lambda row: row.cohort == INTERNAL and not row.test_set).drop(columns="text")
    levels, models = list(data["level"].unique()), list(data["model"].unique())

    def paint(figure: Figure) -> None:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, metric in zip(panels, METRICS, strict=False):
            for place, model in enumerate(models):
                rows, (colour, shape) = (
                    data[(data["metric"] == metric) & (data["model"] == model)],
                    SERIES[place % len(SERIES)],
                )
                x = rows["level"].map(levels.index).to_numpy(float) + 0.12 * (place - (len(models) - 1) / 2)
                axes.vlines(x, rows["low"], rows["high"], colour)
                axes.plot(x, rows["value"], shape, color=colour, label=network_name(model))
            axes.axhline(0.5, color="0.5", linestyle=":")
            axes.set_xticks(range(len(levels)), [f"{level.capitalize()}s" for level in levels])
            axes.set(title=METRICS[metric], xlim=(-0.5, len(levels) - 0.5), ylim=(0, 1))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")

    return Figured(
        "Slides against sequenced regions",
        f"The dotted line is chance. Bars are {INTERVALS}",
        data,
        draw(paint, 7.5, 3),
    )


def _scale_bar(axes: Axes, width_um: float) -> None:
    """The longest round length within a third of the picture."""
    power = 10 ** math.floor(math.log10(width_um / 3))
    length_um = max(step * power for step in (1, 2, 5) if step * power <= width_um / 3)
    label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
    axes.add_artist(
        AnchoredSizeBar(
            axes.transAxes,
            length_um / width_um,
            label,
            "lower right",
            pad=0.2,
            size_vertical=0.008,
            fontproperties={"size": 7},
        )
    )


def _class_style(is_positive: bool) -> dict[str, Any]:
    return {
        "facecolor": POSITIVE if is_positive else NEGATIVE,
        "edgecolor": "white",
        "hatch": "" if is_positive else "//",
    }


def _score_bar(figure: Figure, panels: NDArray[Any], claim: PaperClaim) -> None:
    bar = figure.colorbar(ScalarMappable(cmap=SCORE_COLOURS), ax=panels, shrink=0.6)
    bar.set_ticks([0, 0.5, 1], labels=[f"0 {claim.negative}", "0.5", f"1 {claim.positive}"])
