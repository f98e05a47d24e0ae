"""TCGA barcodes: TCGA-SITE-PARTICIPANT, then the sample, portion and slide."""

import re

BARCODE = re.compile(r"(?P<patient>TCGA[-.](?P<site>[0-9A-Z]{2})[-.][0-9A-Z]{4})([-.].*)?", re.IGNORECASE)


def patient_of(identifier: str) -> str:
    """A sample's or slide's barcode becomes its patient's. Any other identifier is returned as it is."""
    return found["patient"].upper().replace(".", "-") if (found := BARCODE.fullmatch(identifier)) else identifier


def site_of(identifier: str) -> str:
    return found["site"].upper() if (found := BARCODE.fullmatch(identifier)) else ""
