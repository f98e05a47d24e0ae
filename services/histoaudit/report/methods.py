"""The methods, written from the record of what ran."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from histoaudit.core.paper import BOOTSTRAPS
from histoaudit.core.provenance import FilterStep, Split
from histoaudit.core.recipes import DEFAULT_REFERENCE, RANDOM_WEIGHTS, TileRecipe, TrainingRecipe
from histoaudit.core.results import INTERNAL, TaskData, TrainedFold
from histoaudit.core.study_result import GUIDED_GRADCAM, OCCLUSION, StudyResult
from histoaudit.report.display_items import network_name
from histoaudit.study.text import counted, in_prose

SELECTIONS = {"loss": "lowest validation loss", "slide_auroc": "highest AUROC on validation slides"}
POOLINGS = {
    "median": "median logit",
    "mean": "mean logit",
    "mean_probability": "mean probability",
    "max": "highest logit",
}
OF_BAGS = "that of the bag of its tiles, and a patient's the median of their slides"
STARTS = {"imagenet": "ImageNet weights", RANDOM_WEIGHTS: "random weights, as the study asked"}


def methods(result: StudyResult) -> list[str]:
    """Paragraphs: the data and networks, each task, and the statistics."""
    tasks = [
        _task(
            data, data.split, [fold for fold in result.models if fold.task == data.task and fold.model in data.models]
        )
        for data in result.data
        if data.split
    ]
    others = dict.fromkeys(each.description for each in result.predictors if each.description)
    return [
        f"{_cohort(result)} {_recipes(result)} {_networks(result)}".strip(),
        *others,
        *dict.fromkeys(tasks),
        _statistics(result),
    ]


def _cohort(result: StudyResult) -> str:
    slides = "synthetic slides" if result.synthetic else "slides"
    text = f"The study had {result.slides} {slides}{_after(result.filters)}."
    if result.excluded_slides:
        text += f" Of those, {len(result.excluded_slides)} could not be used."
    return text


def _after(steps: Sequence[FilterStep]) -> str:
    lost: dict[str, int] = defaultdict(int)
    for step in steps:
        lost[step.rule] += step.slides_lost
    return f", after slides were left out for: {in_prose(f'{rule} ({n})' for rule, n in lost.items())}" if lost else ""


def _recipes(result: StudyResult) -> str:
    users: dict[TileRecipe, dict[str, None]] = defaultdict(dict)
    for each in result.predictors:
        if each.tiles:
            users[each.tiles][network_name(each.model)] = None
    differ = len({each.tiles for each in result.predictors}) > 1
    cut = [_tiles(tiles, f"For {in_prose(names)}, they" if differ else "They") for tiles, names in users.items()]
    dropped = "Tiles that were mostly background or of low contrast were dropped."
    return " ".join([*cut, dropped, "No colour profile was applied."]) if cut else ""


def _tiles(tiles: TileRecipe, subject: str) -> str:
    target = "a built-in" if tiles.reference == DEFAULT_REFERENCE else "the study's own"
    fitted = ", fitted on each slide" if tiles.stain == "macenko_per_slide" else ""
    stain = (
        "not normalised" if tiles.stain == "none" else f"normalised to {target} reference by Macenko's method{fitted}"
    )
    return (
        f"{subject} were cut into tiles of {tiles.size_px} px at {tiles.mpp:g} µm per pixel, and the stain was {stain}."
    )


def _networks(result: StudyResult) -> str:
    by_start: dict[str, list[str]] = defaultdict(list)
    for model, start in {fold.model: fold.started_from for fold in result.models}.items():
        by_start[STARTS.get(start, f"the weights in {start}")].append(network_name(model))
    if not by_start:
        return ""
    starts = "; ".join(f"{in_prose(names)} started from {start}" for start, names in by_start.items())
    return (
        f"{starts}. All layers were trained with Adam and binary cross-entropy, on flipped tiles drawn inversely to "
        f"their class's frequency, from seed {result.seed}."
    )


def _task(data: TaskData, split: Split, folds: list[TrainedFold]) -> str:
    tested = f"{split.tested_patients} patients were tested"
    if split.repeatedly_tested_patients:
        tested += f", {split.repeatedly_tested_patients} of them more than once"
    if split.untested_patients:
        tested += f"; {split.untested_patients} only trained or validated, and were not scored"
    return (
        f"Task '{data.task}' used {counted(len(split.folds), 'fold')}{_after(data.filters)}. "
        f"The folds were {split.design}. {tested}.{_training(folds, data.training_tiles_per_slide)}"
    )


def _training(folds: list[TrainedFold], tiles_per_slide: int | None) -> str:
    """Of the paper's networks. A head's is in its own description."""
    if not folds:
        return f" Training used at most {tiles_per_slide} tiles a slide." if tiles_per_slide else ""
    recipe, recipes = folds[0].training, {fold.model: fold.training for fold in folds}
    cap = f", on at most {tiles_per_slide} tiles a slide" if tiles_per_slide else ""
    return (
        f" Training ran for {counted(recipe.epochs, 'epoch')} at a learning rate of "
        f"{recipe.learning_rate:g}{cap}, {_batches(recipes)}. "
        f"The weights with the {SELECTIONS[recipe.select]} were kept."
    )


def _batches(recipes: dict[str, TrainingRecipe]) -> str:
    def text(recipe: TrainingRecipe) -> str:
        return f"in batches of {recipe.batch_size}, validating every {recipe.validate_every_batches} batches and epoch"

    usual = next(iter(recipes.values()))
    others = [
        f" ({network_name(model)}: {recipe.batch_size} and {recipe.validate_every_batches})"
        for model, recipe in recipes.items()
        if recipe != usual
    ]
    return text(usual) + "".join(others)


def _statistics(result: StudyResult) -> str:
    repeated = any(data.split and data.split.repeatedly_tested_patients for data in result.data)
    external = any(row.cohort != INTERNAL for audit in result.audits for row in audit.performance)
    sentences = _pooling(result)
    if external and any(each.trained_here for each in result.predictors):
        sentences.append("External cohorts were scored by the median of the fold models.")
    if repeated:
        sentences.append("The verdicts count each patient once, by their first test.")
    sentences.append(f"{'Their intervals' if repeated else 'Intervals'} come from leaving out one patient at a time.")
    return " ".join([*sentences, *_samples(result), *_features(result), *_reproduction(result, repeated)])


def _samples(result: StudyResult) -> Iterator[str]:
    sampling, predictors = result.sampling, result.predictors
    if any(each.tiles and not each.scores_bags for each in predictors):
        most = {GUIDED_GRADCAM: sampling.saliency_tiles, OCCLUSION: sampling.occlusion_tiles}
        used = {each.saliency for each in predictors}
        saliency = "".join(
            f", and {name} at most {min(n, sampling.masking_tiles)}" for name, n in most.items() if name in used
        )
        yield (
            "For each patient and label, edits used seeded samples of tiles: "
            f"at most {sampling.masking_tiles}{saliency}."
        )
    if any(each.tiles and each.scores_bags for each in predictors):
        yield (
            "Edits of bags, and any segmenter, used a seeded sample of "
            f"at most {sampling.bag_tiles} of a slide's tiles."
        )
    of_bags = [audit for audit, each in zip(result.audits, predictors, strict=True) if each.scores_bags]
    if any(check.control_auroc is not None for audit in of_bags for check in audit.checks):
        yield (
            "A bag's expected feature was tested by removing the tiles that held more of it than the bag's mean, "
            f"against {sampling.control_draws} random removals of as many."
        )


def _reproduction(result: StudyResult, repeated: bool) -> Iterator[str]:
    if result.paper:
        medians = ", takes each tile's median over repeated tests," if repeated else ""
        yield (
            f"The reproduction pools the folds' scores{medians} and draws {BOOTSTRAPS:,} bootstrap resamples of "
            "slides, regions or tiles."
        )
    for task in result.paper:
        if task.regions_in_one_pass:
            yield f"It scores each region of '{task.claim.task}' in one pass."


def _pooling(result: StudyResult) -> list[str]:
    users: dict[str, dict[str, None]] = defaultdict(dict)
    for each in result.predictors:
        pooled = f"the {POOLINGS[each.aggregate]} of its tiles, and a patient's that of their slides"
        users[OF_BAGS if each.scores_bags else pooled][network_name(each.model)] = None
    return [
        (f"For {in_prose(names)}, a" if len(users) > 1 else "A") + f" slide's score is {how}."
        for how, names in users.items()
    ]


def _features(result: StudyResult) -> list[str]:
    found = [audit.nuclei for audit in result.audits if audit.nuclei]
    sentences = [f"Masks of {each.subject} came from {each.origin}." for each in found]
    if forms := {row.form for each in found for row in each.masking}:
        masking = f"They were filled in, against {result.sampling.control_draws} displaced controls"
        if "paper" in forms:
            masking += (
                "; and, as in the paper, the first layer's activities under them were zeroed, "
                "against another tile's mask"
            )
        sentences.append(f"{masking}.")
    return list(dict.fromkeys(sentences))
