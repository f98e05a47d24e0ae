"""Writes out the images that a closed product must score."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.core.files import write_atomically
from histoaudit.core.packs import PackedImages
from histoaudit.core.store import Store, digest_of
from histoaudit.core.tables import get_table
from histoaudit.study.cohort import locate
from histoaudit.study.file_names import distinct_names
from histoaudit.study.loading import Study
from histoaudit.study.model_specs import GivenSpec
from histoaudit.study.spreadsheets import to_csv

FOLDER = "to_score"
SHEET = "images.csv"


def hand_over(store: Store, study: Study, unscored: Mapping[str, Sequence[str]], out: Path) -> InputError:
    """`unscored` has each product's tables of images. Returns the error that says what to do next."""
    steps = []
    models = [model for model in study.spec.models if isinstance(model, GivenSpec) and model.name in unscored]
    for model, stem in zip(models, distinct_names(model.name for model in models), strict=True):
        index = pd.concat([get_table(store, key, "image_index") for key in unscored[model.name]])
        index = index.drop_duplicates("name").sort_values("name")  # so not even their order tells an edit
        # A folder for each set of images, so that a later set never replaces a sheet that someone is filling in.
        folder = out / FOLDER / f"{stem}-{digest_of(index['name'].tolist())[:8]}"
        images, files = PackedImages(store, index, "image"), index["name"] + ".png"
        for row, name in enumerate(files):
            if not (folder / name).exists():
                write_atomically(folder / name, images[row])
        if not (folder / SHEET).exists():
            sheet = pd.DataFrame({"image": files, "mpp": model.tiles(study.spec.tiles).mpp, "score": ""})
            write_atomically(folder / SHEET, to_csv(sheet))
        table = locate(model.source, study.path)
        steps.append(
            f"'{model.name}' has yet to score the {len(index)} images in {folder}. Fill in each one's {model.output} "
            f"in {SHEET} there, {'add its rows to' if table.exists() else 'save it as'} {table}, and run this again."
        )
    return InputError("\n".join(steps), "awaiting_scores")
