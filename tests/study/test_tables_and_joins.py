import datetime
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import label_mutations
from histoaudit.core.errors import InputError
from histoaudit.study.study_joins import JoinSpec, joined
from histoaudit.study.tables import open_table, read_table
from tests.support.needs import shared

cells = st.text("abcXYZ079 ,;\"'-.é=", max_size=6).map(str.strip) | st.sampled_from(["007", "NA", "1e5", "TRUE"])


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@given(
    st.lists(st.tuples(cells.filter(bool), cells), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t", "xlsx", "parquet"]),
)
def test_every_format_gives_the_same_text(tmp_path_factory, rows, form):
    frame = (
        pd.DataFrame(rows, columns=[" Patient ID", "Site"])
        .replace("^=", "", regex=True)
        .map(str.strip)
        .replace("", "x")
    )
    path = tmp_path_factory.getbasetemp() / f"table.{form if form.isalpha() else 'csv'}"
    if form == "xlsx":
        workbook(path, [["A title"], [], list(frame), *frame.to_numpy().tolist(), []])
    elif form == "parquet":
        frame.to_parquet(path)
    else:
        text = "# made by hand\nA title\n" + frame.to_csv(sep=form, index=False) + f"{form}\n# the end, at last\n"
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")

    table = read_table(path, ["patient id", "site"])

    assert table.cells.to_numpy().tolist() == frame.to_numpy().tolist()


def test_a_workbooks_cells_read_as_excel_shows_them(tmp_path):
    rows = [
        ["patient", "cohort", "mpp", "when", "flag"],
        [7, "Bonn", 0.25, datetime.date(2020, 1, 2), True, None, "a note"],
        [12.0],
    ]
    book = workbook(path := tmp_path / "a.xlsx", [["Read me"]], rows)
    book.worksheets[1]["A2"].number_format = "000"
    book.worksheets[1].merge_cells("B2:B3")
    book.save(path)

    table = read_table(path, ["patient"])

    assert table.cells[["patient", "cohort", "mpp", "when", "flag"]].to_dict("index") == {
        2: {"patient": "007", "cohort": "Bonn", "mpp": "0.25", "when": "2020-01-02", "flag": "TRUE"},
        3: {"patient": "12", "cohort": "Bonn", "mpp": "", "when": "", "flag": ""},
    }


def test_no_sheet_is_dropped_silently_and_a_broken_workbook_is_named(tmp_path):
    workbook(tmp_path / "two.xlsx", [["patient"], ["a"]], [["patient"], ["b"]])
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "two.xlsx").read_bytes()[:900])

    with pytest.raises(InputError, match="each hold such a table"):
        read_table(tmp_path / "two.xlsx", ["patient"])
    with pytest.raises(InputError, match=r"cut\.xlsx: is not a whole Excel workbook"):
        read_table(tmp_path / "cut.xlsx", ["patient"])


def test_an_identifier_with_a_hash_is_no_comment(tmp_path):
    (tmp_path / "a.csv").write_text("patient,x\n#12,a\n# 13,b\n#no more\n")
    assert read_table(tmp_path / "a.csv", ["patient"]).column("patient").tolist() == ["#12", "# 13"]


def slide_table(slides, patients):
    return open_table(pd.DataFrame({"slide": slides, "patient": patients}, dtype=str), "slides", ["slide", "patient"])


@pytest.fixture(scope="module")
def luad():
    """The diagnostic slides, with the slide's barcode standing in the patient column."""
    names = read_table(shared("molecular/gdc_manifest_luad_diagnostic.txt"), ["filename"]).column("filename")
    return slide_table("slides\\" + names, names.str.split(".").str[0]), json.loads(
        shared("molecular/expected.json").read_text()
    )


def join(slides, name, **spec):
    table, notes = joined(slides, shared(f"molecular/{name}"), JoinSpec(table=name, **spec))
    return table.cells.assign(patient=table.column("patient").str[:12]), notes[0]


def test_slide_lists_join_by_slide(luad):
    slides, expected = luad[0], luad[1]["slides"]

    rows, note = join(slides, "luad_slide_magnification.csv", on="wsi_name")

    unused = expected["magnification_rows"] - expected["same_file_names_in_both"]
    assert (
        f"by slide: {expected['same_file_names_in_both']} slides matched, 0 have no row there, and {unused} of its 541"
        in note
    )
    per_patient = rows["patient"].value_counts()
    assert (len(per_patient), (per_patient > 1).sum(), per_patient.max(), rows["center"].nunique()) == tuple(
        expected[key]
        for key in ("manifest_patients", "patients_with_several_slides", "most_slides_for_one_patient", "sites")
    )
    assert "05" in set(rows["center"])


def test_mutation_labels_join_by_patient(luad, tmp_path):
    slides, expected = luad[0], luad[1]["gdc_drop_silent_intron"]
    label_mutations(shared("molecular/gdc_luad_7genes.maf"), positive="KRAS", negative="EGFR").table.to_csv(
        tmp_path / "l.csv", index=False
    )

    table, (note,) = joined(slides, tmp_path / "l.csv", JoinSpec(table="l.csv"))

    patients = table.column("patient").str[:12].groupby(table.column("label")).nunique()
    assert (patients["KRAS"], patients["EGFR"]) == (expected["KRAS_with_slide"], expected["EGFR_with_slide"])
    lost = expected["KRAS"] + expected["EGFR"] - patients["KRAS"] - patients["EGFR"]
    assert f"{expected['slides']} slides matched, {530 - expected['slides']} have no row there, and {lost} of" in note


@pytest.mark.parametrize(
    ("name", "key", "column", "level", "read"),
    [
        ("cbioportal_luad_protein_changes_wide.csv", "Patient ID", "KRAS", "sample", pd.read_csv),
        ("luad_expert_pathology_review.csv", "sample", "gender", "sample", pd.read_csv),
        ("gdc_luad_sequenced_aliquots.tsv", "tumor_sample_barcode", "maf_file", "sample", pd.read_table),
        ("kather_TCGA-LUAD-DX_SLIDE.csv", "FILENAME", "project_id", "slide", pd.read_csv),
        ("kather_TCGA-LUAD-DX_CLINI.xlsx", "PATIENT", "gender", "patient", pd.read_excel),
        (
            "cbioportal_luad_data_clinical_sample.txt",
            "PATIENT_ID",
            "CANCER_TYPE",
            "patient",
            lambda path: pd.read_table(path, skiprows=4),
        ),
    ],
)
def test_real_tables_join_at_their_own_level_as_pandas_would(luad, name, key, column, level, read):
    length = {"patient": 12, "sample": 15, "slide": None}[level]
    other = read(shared(f"molecular/{name}"))
    ours, theirs = luad[0].column("patient").str[:length], other[key].str[:length]
    single = other[column].dropna().groupby(theirs).unique().loc[lambda values: values.map(len) == 1].str[0]

    rows, note = join(luad[0], name, on=key, columns=[column])

    assert f"by {level}: {ours.isin(theirs).sum()} slides matched" in note
    assert f"{(~theirs.isin(ours)).sum()} of its {len(other)} rows" in note
    assert rows[column.lower()][ours.isin(single.index)].tolist() == ours.map(single).dropna().tolist()


def test_a_normal_samples_row_is_not_given_to_the_tumours_slide(tmp_path):
    (tmp_path / "a.csv").write_text("patient,driver\nTCGA-05-4244-01A,KRAS\nTCGA-05-4244-11A,WT\n")
    named, unnamed = (slide_table([name], ["TCGA-05-4244"]) for name in ("TCGA-05-4244-01Z-00-DX1.ab.svs", "1.svs"))

    assert joined(named, tmp_path / "a.csv", JoinSpec(table="a"))[0].column("driver").tolist() == ["KRAS"]
    table, notes = joined(unnamed, tmp_path / "a.csv", JoinSpec(table="a"))
    assert table.column("driver").tolist() == [""]
    assert "disagree on 'driver'" in notes[1]


def test_other_identifiers_join_as_text_and_slides_by_file_name(tmp_path):
    (tmp_path / "a.csv").write_text("patient,grade\n007,high\n7,low\nP9,mid\n")
    (tmp_path / "b.csv").write_text("slide,stain\nB.1,old\n")
    slides = slide_table(["x/a.svs", "x/b.1.svs"], ["007", "p9"])

    assert joined(slides, tmp_path / "a.csv", JoinSpec(table="a"))[0].column("grade").tolist() == ["high", "mid"]
    assert joined(slides, tmp_path / "b.csv", JoinSpec(table="b", on="slide"))[0].column("stain").tolist() == [
        "",
        "old",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("patient,x\nq,1\n", "shares no value"),
        ("patient,slide\na,1\n", "slide table's own"),
        ("patient,cohort\na,Bonn\n", "no single cohort"),
    ],
)
def test_a_join_that_would_mislead_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        joined(slide_table(["1.svs", "2.svs"], ["a", "b"]), tmp_path / "a.csv", JoinSpec(table="a"))


def test_slides_of_one_name_in_two_folders_never_share_a_row(tmp_path):
    slides, spec = (
        slide_table(["bonn/1.svs", "graz/1.svs", "graz/2.ome.tif"], list("abc")),
        JoinSpec(table="a", on="slide"),
    )
    (tmp_path / "paths.csv").write_text("slide,driver\nbonn\\1.svs,KRAS\n2,EGFR\n")
    (tmp_path / "names.csv").write_text("slide,driver\n2,EGFR\n1.svs,KRAS\n")

    assert joined(slides, tmp_path / "paths.csv", spec)[0].column("driver").tolist() == ["KRAS", "", "EGFR"]
    with pytest.raises(InputError, match=r"line 3: several slides are called '1\.svs'"):
        joined(slides, tmp_path / "names.csv", spec)


def test_a_placeholder_is_no_key(tmp_path):
    (tmp_path / "slides.csv").write_text("slide,patient,block\n1.svs,a,B1\n2.svs,b,unknown\n")
    (tmp_path / "a.csv").write_text("block,driver\nB1,EGFR\nunknown,KRAS\n")

    table, _ = joined(
        read_table(tmp_path / "slides.csv", ["slide"]), tmp_path / "a.csv", JoinSpec(table="a", on="block")
    )

    assert table.column("driver").tolist() == ["EGFR", ""]


def test_a_formula_that_was_never_calculated_is_not_an_empty_cell(tmp_path):
    workbook(tmp_path / "a.xlsx", [["patient", "cohort"], ["a", "Bonn"], ["b", "=B2"]])

    with pytest.raises(InputError, match=r"B3 .* never calculated"):
        read_table(tmp_path / "a.xlsx", ["patient"])
