"""TCGA barcodes: TCGA-SITE-PARTICIPANT, then the sample, portion and slide."""

import re

BARCODE = re.compile(r"(?P<patient>TCGA[-.](?P<site>[0-9A-Z]{2})[-.][0-9A-Z]{4})([-.].*)?", re.IGNORECASE)
PATIENT = re.compile(r"TCGA[-.][0-9A-Z]{2}[-.][0-9A-Z]{4}", re.IGNORECASE)
SAMPLE = re.compile(PATIENT.pattern + r"[-.]\d\d", re.IGNORECASE)
SLIDE = re.compile(SAMPLE.pattern + r"[A-Z][-.]\d\d[-.](DX|TS|BS|MS)[0-9A-Z]+", re.IGNORECASE)
LEVELS = ("patient", "sample", "slide")


def patient_of(identifier: str) -> str:
    """A sample's or slide's barcode becomes its patient's. Any other identifier is returned as it is."""
    return found["patient"].upper().replace(".", "-") if (found := BARCODE.fullmatch(identifier)) else identifier


def site_of(identifier: str) -> str:
    return found["site"].upper() if (found := BARCODE.fullmatch(identifier)) else ""


def level_of(identifier: str) -> int:
    """1 for a patient's barcode, 2 for a sample's or an aliquot's, 3 for a slide's, and 0 for anything else."""
    if SLIDE.match(identifier):
        return 3
    if SAMPLE.match(identifier):
        return 2
    return 1 if BARCODE.fullmatch(identifier) else 0


def barcode_at(identifier: str, level: int) -> str:
    """Cut to a level that it has. A sample is its two digits: slides and assays come from different vials of it."""
    found = (PATIENT, SAMPLE, SLIDE)[level - 1].match(identifier)
    return (found[0] if found else identifier).upper().replace(".", "-")
