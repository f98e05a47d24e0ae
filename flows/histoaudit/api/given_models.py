"""Reads each model that was trained elsewhere, tries it, and puts it in the store with its card."""

from pathlib import Path

import pandas as pd
import safetensors.torch
import torch

from histoaudit.api.pasts import training_past
from histoaudit.attribution.any_network import GradCamAtLayer
from histoaudit.core.errors import InputError, said_of
from histoaudit.core.files import file_sha256, require_file
from histoaudit.core.model_card import FORMS_THAT_ARE_CODE, GIVEN_STAGE, BagInput, GivenCard, NetworkSource
from histoaudit.core.provenance import InputDigest
from histoaudit.core.settings import Settings
from histoaudit.core.stages import Product, Stage
from histoaudit.core.store import Store
from histoaudit.core.tables import put_table
from histoaudit.flows.plan import StagedModel
from histoaudit.models.device import on_device
from histoaudit.models.given import as_users_fault, load_network
from histoaudit.models.given_head import given_scorer
from histoaudit.models.given_scorer import agree, log_odds, probe_tiles
from histoaudit.models.pretrained import read_tensors
from histoaudit.study.classes import NEGATIVE, POSITIVE
from histoaudit.study.cohort import locate, users_column
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import GivenSpec
from histoaudit.study.outlines import OUTSIDE
from histoaudit.study.own_scores import read_closed_scores, read_own_scores
from histoaudit.study.spec import TaskSpec
from histoaudit.study.text import folded, listed

GIVEN = Stage(GIVEN_STAGE, version=1)
MAX_MODEL_BYTES = 16 << 30
MAX_ONNX_BYTES = 2 << 30  # what one protobuf message can hold
CHECKPOINT_KEYS = ("state_dict", "model_state_dict", "model")


def stage_given(
    store: Store, study: Study, model: GivenSpec, settings: Settings, bags: BagInput | None = None
) -> StagedModel:
    with said_of(f"{study.path}, model '{model.name}' ({model.source})"):
        source = _source(store, model, study.path)
        cards = {
            name: _card(study, model, source, task).model_copy(update={"bags": bags})
            for name, task in study.spec.tasks.items()
            if model.is_for(name)
        }
        own = (
            read_own_scores(locate(model.scores, study.path), study.slides, model.speaks_in_logits)
            if model.scores
            else None
        )
        of_one_class = [key for key in ("scores", "threshold") if getattr(model, key) is not None]
        if of_one_class and len({card.positive_output for card in cards.values()}) > 1:
            raise InputError(
                f"'{of_one_class[0]}' can be of one class only. Name that class's task under 'tasks'.", "invalid_value"
            )
        past = training_past(model.trained_on, study)
        if model.closed:
            keys = {name: _put_closed(store, model, card, study.path) for name, card in cards.items()}
        else:
            tried = on_device(settings.device, settings.threads, lambda device: _tried(store, source, cards, device))
            keys = {name: _put(store, card) for name, card in tried.items()}
    return StagedModel(
        manifests=keys,
        code_sha256=source.code_sha256,
        past=past,
        own_scores=None if own is None else put_table(store, own, "scores"),
        inputs=_digests(model, study.path),
    )


def _file_named_by(model: GivenSpec) -> str | None:
    return model.factory.rpartition(":")[0] if model.factory else model.file


def _source(store: Store, model: GivenSpec, study_path: Path) -> NetworkSource:
    fields: dict[str, object] = {
        "form": model.form,
        "outputs": max(1, len(model.classes)),
        "batch_size": model.batch_size,
    }
    fields["name"] = model.source.rpartition(":")[2] if model.factory else model.timm or model.torchvision or ""
    if typed := _file_named_by(model):
        require_file(path := locate(typed, study_path), MAX_ONNX_BYTES if model.form == "onnx" else MAX_MODEL_BYTES)
        if model.form in FORMS_THAT_ARE_CODE:
            fields["code_sha256"] = file_sha256(path)
        fields |= {"path": str(path)} if model.factory else {"data": _put_file(store, path, model.form)}
    if model.weights:
        require_file(path := locate(model.weights, study_path), MAX_MODEL_BYTES)
        tensors = read_tensors(path, *CHECKPOINT_KEYS)
        # Copies, since safetensors refuses tensors that share their memory.
        copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
        fields["data"] = store.put(safetensors.torch.save(copies), "safetensors")
    return NetworkSource.model_validate(fields)


def _put_file(store: Store, path: Path, form: str) -> str:
    if form == "onnx":
        from histoaudit.models.onnx_graphs import in_one_piece

        with as_users_fault("is not a whole ONNX file; export it again"):
            data = in_one_piece(path)
        return store.put(data, form)
    with path.open("rb") as file:
        return store.put_file(file, form)


def _card(study: Study, model: GivenSpec, source: NetworkSource, task: TaskSpec) -> GivenCard:
    tiles, negated = model.tiles(study.spec.tiles), _stands_for_negative(study, model, task)
    outputs = [folded(name) for name in model.classes] or [folded(task.classes.positive)]
    if folded(task.classes.positive) not in outputs:
        raise InputError(
            f"none of its classes ({listed(model.classes)}) is '{task.classes.positive}'. Spell them as the task "
            "does, or name the tasks that it is for under 'tasks'.",
            "unknown_class",
        )
    if negated and model.aggregate == "max":  # the highest of the negated scores is the model's lowest
        raise InputError(
            f"'aggregate: max' looks for '{model.positive}', which is the task's negative class. Make it the task's "
            "'positive'.",
            "invalid_value",
        )
    threshold = model.threshold or 0.0
    if model.threshold is not None and not model.speaks_in_logits:
        threshold = log_odds(torch.tensor(model.threshold, dtype=torch.float64)).item()
    return GivenCard(
        source=source,
        size_px=tiles.size_px,
        mpp=tiles.mpp,
        normalised=tiles.stain != "none",
        **model.model_dump(include={"mean", "std", "output"}),
        positive_output=outputs.index(folded(task.classes.positive)),
        negated=negated,
        threshold_logit=(-threshold if negated else threshold) + 0.0,  # never -0.0, which would be another card
        layer=model.layer or "",
    )


def _stands_for_negative(study: Study, model: GivenSpec, task: TaskSpec) -> bool:
    """Only a task's one negative class will do: being of one of several says nothing of the others."""
    if not model.positive or task.classes.of(model.positive) == POSITIVE:
        return False
    rows = study.label_table(task)
    values = rows[users_column(task.label.column)].unique() if task.label.column else [task.label.negative or OUTSIDE]
    if {folded(value) for value in values if task.classes.of(value) == NEGATIVE} != {folded(model.positive)}:
        raise InputError(
            f"a high score means '{model.positive}', but the task is '{task.classes.positive}' against "
            f"'{task.classes.negative_name(values)}'. Spell it as the task does, or name the tasks that it is for "
            "under 'tasks'.",
            "unknown_class",
        )
    return True


def _tried(
    store: Store, source: NetworkSource, cards: dict[str, GivenCard], device: torch.device
) -> dict[str, GivenCard]:
    data = store.get(source.data) if source.data else b""
    network = load_network(source, data, [source.code_sha256], device)
    scorers = {name: given_scorer(network, card, device) for name, card in cards.items()}
    probes, first = {name: scorer.probe() for name, scorer in scorers.items()}, next(iter(cards))
    if source.form == "factory":
        again = load_network(source, data, [source.code_sha256], device)
        if again.built_sha256 != network.built_sha256 or not agree(
            given_scorer(again, cards[first], device).probe(), probes[first]
        ):
            raise InputError(
                "it builds a different network each time, so some weights are random. Load every trained weight in "
                "the factory, or name their file under 'weights'.",
                "random_weights",
            )
    if cards[first].layer:
        GradCamAtLayer(scorers[first])(probe_tiles(cards[first].size_px)[:1])
    known = {"built_sha256": network.built_sha256}
    return {name: card.model_copy(update={**known, "probe_scores": probes[name]}) for name, card in cards.items()}


def _put_closed(store: Store, model: GivenSpec, card: GivenCard, study_path: Path) -> str:
    """Until its table exists, the product has scored nothing."""
    table = pd.DataFrame({"image": pd.Series(dtype=str), "score": pd.Series(dtype=float)})
    if (path := locate(model.source, study_path)).exists():
        table = read_closed_scores(path, model.speaks_in_logits)
    scores = torch.tensor(table["score"].to_numpy())
    logits = (scores if model.speaks_in_logits else log_odds(scores)).numpy() * (-1 if card.negated else 1)
    source = card.source.model_copy(update={"data": put_table(store, table.assign(score=logits), "scores")})
    return _put(store, card.model_copy(update={"source": source}))


def _put(store: Store, card: GivenCard) -> str:
    objects = {"card": store.put_json(card)} | ({"data": card.source.data} if card.source.data else {})
    return GIVEN.run_once(store, objects, {}, lambda: Product(objects)).key


def _digests(model: GivenSpec, study_path: Path) -> list[InputDigest]:
    typed = filter(None, (_file_named_by(model), model.weights, model.closed, model.trained_on, model.scores))
    paths = {name: locate(name, study_path) for name in typed}
    return [
        InputDigest(kind="model", name=name, sha256=file_sha256(path)) for name, path in paths.items() if path.is_file()
    ]
