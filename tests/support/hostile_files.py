"""Each parser of users' files with a sound sample, ways to damage one, and files past each limit."""

import io
import json
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

from histoaudit.core.nuclei import PANNUKE_TYPES
from histoaudit.imaging.mask_images import read_mask
from histoaudit.study.annotations import read_outlines
from histoaudit.study.cohort import regions_from, rows_to_filter
from histoaudit.study.shape_files import SlideFacts, read_nuclei
from histoaudit.study.study_file import read_study_file
from histoaudit.study.study_joins import JoinSpec, joined
from histoaudit.study.tables import read_table
from tests.support.drawings import asap_xml, geojson, square

SHAPES = [("Tumor", square(0, 0, 90)), ("Exclusion", square(9, 9, 20)), ("", square(0, 0, 40)[[0, 2, 1, 3]])]
TABLE = """# a note
slide,patient,cohort,mpp,x,y,width,height
"a, b.svs",007,,0.5,0,0,9,9
c.svs,TCGA-05-4244-01,far,"0,25",1,1,8,8
"""
IMAGESCOPE = """<Annotations><Annotation Id="1" Name="" Type="4"><Attributes><Attribute Name="T" Value=""/></Attributes><Regions>
<Region Id="1" Type="0" NegativeROA="0"><Vertices><Vertex X="0" Y="0"/><Vertex X="90" Y="0"/><Vertex X="9" Y="90"/></Vertices></Region>
<Region Id="2" Type="2" NegativeROA="1"><Vertices><Vertex X="9" Y="9"/><Vertex X="20" Y="20"/></Vertices></Region>
<Region Id="3" Type="1" Text="x"><Vertices><Vertex X="50" Y="50"/><Vertex X="70" Y="70"/></Vertices></Region>
</Regions></Annotation></Annotations>"""  # noqa: E501
STUDY = """slides: s.csv
join: [{table: c.xlsx, on: id, columns: [a]}]
annotations: {classes: {T: [_0, _1]}, holes: _2}
folds: {design: paper, count: 6, repeats: 2}
filters: [{column: a, keep: [x]}]
nuclei: {from: n, types: pannuke}
tasks: {t: &t {label: {from: annotation, positive: T}, relies_on: tumour nuclei, label_error: 0.1}, u: *t}
"""
HOVERNET = {
    "mag": 40,
    "nuc": {"1": {"contour": [[2, 2], [9, 2], [9, 9]], "type": 1}, "3": {"contour": [[5, 5]], "type": None}},
}
TOKEN = re.compile(rb"[\w.]+|\s+|.", re.DOTALL)
NASTY = [
    b"",
    b"0",
    b"-1",
    b"1e999",
    b"NaN",
    b"1e-320",
    b"9" * 30,
    b"null",
    b"true",
    b"[]",
    b"{}",
    b'"',
    b"'",
    b",",
    b"\n",
    b"\x00",
    b"\xff",
    b"<",
    b"&",
    b"#",
    b"*t",
    b"Point",
    b"MultiPolygon",
    b"GeometryCollection",
    b"contour",
    b"Feature",
    "\u00b2".encode(),
]


def read_cohort_table(path):
    table = read_table(path, ["slide", "patient"])
    rows_to_filter(table)
    table.numbers("mpp")
    regions_from(table, pd.DataFrame({"path": [str(path.with_name("c.svs"))], "ready_made": False}))
    joined(read_table(path, ["slide", "patient"], []), path, JoinSpec(table="t", columns=["mpp"]))


def workbook_parts():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in pd.read_csv(io.StringIO(TABLE), comment="#", header=None).fillna("").to_numpy().tolist():
        book.active.append(row)
    book.active.merge_cells("G2:G3")
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(parts):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def mask_png():
    Image.fromarray(np.eye(9, dtype=np.uint8) * 255).save(file := io.BytesIO(), "png")
    return file.getvalue()


SHEET, WORKBOOK = "xl/worksheets/sheet1.xml", workbook_parts()
PARSERS = {
    "table.csv": (read_cohort_table, TABLE.encode()),
    "table.xlsx": (read_cohort_table, WORKBOOK[SHEET]),
    "study.yaml": (read_study_file, STUDY.encode()),
    "imagescope.xml": (read_outlines, IMAGESCOPE.encode()),
    "asap.xml": (read_outlines, asap_xml(SHAPES).encode()),
    "qupath.geojson": (read_outlines, geojson(SHAPES).encode()),
    "nuclei.json": (
        lambda path: read_nuclei(path, SlideFacts(99, 99, 20.0), PANNUKE_TYPES),
        json.dumps(HOVERNET).encode(),
    ),
    "mask.png": (read_mask, mask_png()),
}


def write(name, data, folder):
    (path := folder / name).write_bytes(zipped(WORKBOOK | {SHEET: data}) if name.endswith(".xlsx") else data)
    return path


def parse(name, data, folder):
    PARSERS[name][0](write(name, data, folder))


def damaged(data, rng):
    """Mostly by whole words, so that much of the damage gets past the syntax."""
    tokens = TOKEN.findall(data)
    words = [place for place, token in enumerate(tokens) if token[:1].isalnum()]
    for _ in range(rng.integers(1, 4)):
        word, anywhere = rng.choice(words), rng.integers(len(tokens))
        match rng.integers(6):
            case 0 | 1:
                tokens[word] = NASTY[rng.integers(len(NASTY))]
            case 2:
                tokens[word] = tokens[rng.choice(words)]
            case 3:
                tokens[anywhere] = NASTY[rng.integers(len(NASTY))]
            case 4:
                tokens[anywhere] += b"".join(tokens[anywhere + 1 : anywhere + rng.integers(40)])
            case 5:
                tokens[anywhere : anywhere + 9] = [b""] * len(tokens[anywhere : anywhere + 9])
    return b"".join(tokens)


def sheet_with(rows, merged=b""):
    namespace = b'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    return b"<worksheet " + namespace + b"><sheetData>" + rows + b"</sheetData>" + merged + b"</worksheet>"


def scribble():
    return geojson([("T", np.random.default_rng(0).integers(50_000, size=(100_000, 2)))]).encode()


LAUGHS = b"".join(b'<!ENTITY e%d "%s">' % (n + 1, b"&e%d;" % n * 10) for n in range(12))
PAST_A_LIMIT = {
    "XML entities": ("asap.xml", lambda: b'<!DOCTYPE a [<!ENTITY e0 "x">' + LAUGHS + b"]><a>&e12;</a>", "entities"),
    "XML nested a million deep": ("asap.xml", lambda: b"<a>" * 10**6 + b"</a>" * 10**6, "nested over 20"),
    "XML of 3 million vertices": ("asap.xml", lambda: b"<a>" + b'<Coordinate X="1" Y="2"/>' * 3_000_000, "vertices"),
    "XML of 200 MiB": ("asap.xml", lambda: b" " * (200 << 20), "larger than the limit"),
    "JSON nested a million deep": ("qupath.geojson", lambda: b"[" * 10**6, "nested too deep"),
    "JSON of 10 million vertices": ("qupath.geojson", lambda: b"[" + b"[1,2]," * 10**7, "vertices"),
    "A scribble of 100,000 vertices": ("qupath.geojson", scribble, "cross over"),
    "YAML nested 10,000 deep": ("study.yaml", lambda: b"[" * 10_000, "nested over 20"),
    "YAML aliases of aliases": ("study.yaml", lambda: b"a: &a [1]\nb: &b [*a, *a]\nc: [*b, *b]", "alias inside"),
    "A table's line of 100 MiB": ("table.csv", lambda: b"slide,patient\n" + b"x" * (100 << 20), "has a line of over"),
    "A workbook of 300 MiB unpacked": ("table.xlsx", lambda: b" " * (300 << 20), "unpacked"),
    "A workbook with far cells": (
        "table.xlsx",
        lambda: sheet_with(b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (n, n) for n in range(1, 9999))),
        "cells",
    ),
    "A workbook's row 2,000,000,000": (
        "table.xlsx",
        lambda: sheet_with(b'<row r="2000000000"><c><v>1</v></c></row>'),
        "cells",
    ),
}
