"""Starts a study from the paper's."""

import os
from pathlib import Path

from histoaudit.core.errors import InputError
from histoaudit.core.files import make_output_folder, write_atomically

HEADERS = {
    "slides.csv": "slide,patient,cohort,site,annotation,driver,origin,subtype,patterns,"
    "second_cancer,other_ras,prior_treatment,no_magnification,pen_marks\n",
    "regions.csv": "slide,x,y,width,height,driver,patterns\n",
}


def init_study(folder: str | os.PathLike[str] = ".") -> list[Path]:
    """Write a commented study file and, unless they exist, its empty tables. Returns the files that were written."""
    from histoaudit.study.profiles import paper_template

    study = Path(folder, "study.yaml")
    if os.path.lexists(study):
        raise InputError(f"{study}: exists already, and is left as it is. Name another folder.", "bad_output")
    make_output_folder(study.parent)
    texts = {study: paper_template(), **{study.with_name(name): text for name, text in HEADERS.items()}}
    new = [path for path in texts if not os.path.lexists(path)]
    for path in new:
        write_atomically(path, texts[path].encode())
    return new
