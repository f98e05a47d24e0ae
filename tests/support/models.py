"""Registered models that cost no study: seeded networks under a real audit of a small table."""

import functools

import numpy as np
import pandas as pd
import torch

from histoaudit.api import audit_scores
from histoaudit.core.model_card import ModelCard
from histoaudit.core.recipes import TrainingRecipe
from histoaudit.core.registered_model import RegisteredModel
from histoaudit.core.registry import Registry
from histoaudit.core.stages import Product, Stage
from histoaudit.core.study_result import Predictor
from histoaudit.models.checkpoints import put_weights
from histoaudit.models.networks import IMAGENET_MEAN, IMAGENET_STD, new_network


@functools.cache
def table_audit():
    label = np.arange(60) % 2
    table = pd.DataFrame({"patient": range(60), "label": label, "score": np.random.default_rng(0).normal(3 * label)})
    return audit_scores(table, patient="patient", label="label", score="score")


def put_manifest(store, stage, **objects):
    return Stage(stage, 1).run_once(store, objects, {}, lambda: Product(objects)).key


def put_network(store, recipe, seed, architecture="resnet18", network=None):
    """By default untrained, with its logits scaled to about 1."""
    if network is None:
        network = new_network(architecture, None, torch.Generator().manual_seed(seed))
        with torch.no_grad():
            network(torch.randn(8, 3, 64, 64, generator=torch.Generator().manual_seed(seed)))  # sets the batch norms
    fields = {"architecture": architecture, "tiles": recipe, "mean": IMAGENET_MEAN, "std": IMAGENET_STD, "seed": seed}
    untrained = {"training_tiles": 0, "validation_tiles": 0, "validations": [], "selected_step": 0, "device": "cpu"}
    card = ModelCard(initial_weights="random", training=TrainingRecipe(), **fields, **untrained)
    return put_manifest(store, "training", weights=put_weights(store, network.state_dict()), card=store.put_json(card))


def register(store, name, models, recipe, bags=None, code_sha256=""):
    predictor = Predictor(task="task", model=name, tiles=recipe, within=None, bags=bags)
    model = RegisteredModel(
        name=name,
        audit=table_audit(),
        predictor=predictor,
        models=models,
        code_sha256=code_sha256,
        plan_sha256="",
        synthetic=True,
    )
    Registry(store).put(model)
    return model
