"""Labels from mutation calls."""

import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histoaudit.api import InputError, label_mutations
from histoaudit.study import tables
from histoaudit.study.spreadsheets import to_csv
from tests.support.needs import histoaudit, shared

GENES = {"positive": "KRAS", "negative": "EGFR"}
COLUMNS = ["Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification", "HGVSp_Short"]
BOTH = [("KRAS", "a", "Missense_Mutation", "p.G12C"), ("EGFR", "b", "Missense_Mutation", "p.L858R")]


@pytest.fixture(scope="module")
def gdc():
    return shared("molecular/gdc_luad_7genes.maf")


@pytest.fixture(scope="module")
def expected():
    return pd.read_csv(shared("molecular/expected_labels_gdc.csv"))[["patient", "label"]].sort_values(
        "patient", ignore_index=True
    )


def maf_text(rows):
    return "#version 2.4\n" + "".join("\t".join(row) + "\n" for row in [COLUMNS, *rows])


def labels_of(rows, **options):
    return dict(label_mutations(pd.DataFrame(rows, columns=COLUMNS), **GENES | options).table.to_numpy())


def test_the_command_prints_the_reference_labels_and_counts_each_step(gdc, expected):
    done = histoaudit("labels", gdc, "--positive", "KRAS", "--negative", "egfr")

    assert done.stdout == expected.to_csv(index=False)
    assert "Only silent or intronic variants: 3 lost, 223 left" in done.stderr
    assert "Mutated in both KRAS/NRAS/HRAS and EGFR: 1 lost, 222 left" in done.stderr
    assert "148 KRAS, 74 EGFR" in done.stderr


def test_gzipped_joined_and_split_files_give_the_same_labels(gdc, expected, tmp_path):
    lines, no_rows = gdc.read_text().splitlines(keepends=True), shared("molecular/gdc_one_aliquot_no_rows.maf")
    contigs = [f"## contig=<ID={number}>\n" for number in range(3400)]
    halves = [gzip.compress("".join(part).encode()) for part in (contigs + lines[:400], lines[:6] + lines[400:])]
    paths = [tmp_path / name for name in ("a.maf.gz", "b.MAF.GZ", "joined.maf.gz")]
    for path, data in zip(paths, [*halves, b"".join(halves)], strict=True):
        path.write_bytes(data)

    split, joined = (label_mutations(source, **GENES) for source in ([*paths[:2], no_rows], paths[2]))

    pd.testing.assert_frame_equal(split.table, expected)
    pd.testing.assert_frame_equal(joined.table, expected)
    assert split.steps == joined.steps == label_mutations(gdc, **GENES).steps
    assert "Files without a row: 1." in split.notes


@pytest.mark.parametrize(
    ("reference", "rows", "column"),
    [
        ("hotspot_Y", "hotspot == 'Y'", "HGVSp_Short"),
        ("hotspot_Y", "hotspot == 'Y'", "HGVSp"),
        ("COSMIC_id", "COSMIC.notna()", "COSMIC"),
    ],
)
def test_a_list_of_significant_variants_gives_the_reference_counts(gdc, reference, rows, column):
    counts = json.loads(shared("molecular/expected.json").read_text())[f"gdc_then_require_{reference}"]
    calls = pd.read_csv(gdc, sep="\t", skiprows=5, dtype=str).query(rows)
    significant = pd.DataFrame({"gene": calls["Hugo_Symbol"], "variant": calls[column].str.removeprefix("p.")}).dropna()

    derived = label_mutations(gdc, **GENES, significant=significant)

    assert derived.table["label"].value_counts().to_dict() == {gene: counts[gene] for gene in ("KRAS", "EGFR")}
    assert derived.steps[-1].lost == 74 - counts["EGFR"]


def test_a_codon_stands_for_its_substitutions_in_its_own_gene():
    changes = {"c": "p.G12D", "d": "p.G128D", "e": "p.L858R", "f": "p.G12Afs*3"}
    rows = [*BOTH, *(("KRAS", name, "Missense_Mutation", change) for name, change in changes.items())]
    significant = pd.DataFrame({"gene": ["kras", "EGFR"], "variant": ["G12", "p.(L858R)"]})

    assert labels_of(rows, significant=significant) == {"a": "KRAS", "b": "EGFR", "c": "KRAS"}


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["KRAS", "EGFR", "NRAS", "HRAS", "TP53"]),
            st.sampled_from("cdefg"),
            st.sampled_from(["Missense_Mutation", "In_Frame_Del", "Silent", "Intron", "3'UTR"]),
            st.just(""),
        ),
        max_size=20,
    )
)
def test_any_calls_follow_the_rules_and_the_steps_add_up(calls):
    rows, wanted = [*calls, *BOTH], {}
    for patient in "abcdefg":
        mutated = {gene for gene, name, kind, _ in rows if name == patient and kind[:3] in ("Mis", "In_")} - {"TP53"}
        if mutated == {"EGFR"} or ("KRAS" in mutated and "EGFR" not in mutated):
            wanted[patient] = "EGFR" if "EGFR" in mutated else "KRAS"

    derived = label_mutations(pd.DataFrame(rows, columns=COLUMNS), **GENES)

    assert dict(derived.table.to_numpy()) == wanted == labels_of(rows[::-1], positive="EGFR", negative="KRAS")
    assert len({row[1] for row in rows}) - sum(step.lost for step in derived.steps) == len(wanted)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.maf", maf_text([]).encode(), "has no rows"),
        ("a.maf", maf_text(BOTH[:1]).encode(), "no row for the gene 'EGFR'"),
        ("a.maf", maf_text([*BOTH, ("KRAS", "c", "synonymous", "")]).encode(), "line 5: 'synonymous' is not a Variant"),
        ("a.maf", maf_text([*BOTH, ("KRAS", "", "Silent", "")]).encode(), "line 5: 'Tumor_Sample_Barcode' is empty"),
        ("a.maf", b"gene\tsample\nKRAS\ta\n", "no column 'hugo_symbol'"),
        ("a.maf.gz", gzip.compress(maf_text(BOTH).encode())[:-9], "not a whole gzip file"),
        ("a.maf.gz", maf_text(BOTH).encode(), "not a whole gzip file"),
        ("a.maf.gz", gzip.compress(maf_text(BOTH).encode() + b"\n" * 2**21), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(name, data, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 2**20)
    (tmp_path / name).write_bytes(data)

    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        label_mutations(tmp_path / name, **GENES)


def test_a_list_that_cannot_apply_is_refused():
    significant = pd.DataFrame({"gene": ["KRAS", "EGFR"], "variant": ["G12C", "L858R"]})

    with pytest.raises(InputError, match="lists no variant of 'EGFR'"):
        labels_of(BOTH, significant=significant[:1])
    with pytest.raises(InputError, match="line 2: 'exon 19 deletion' is not"):
        labels_of(BOTH, significant=significant.replace("L858R", "exon 19 deletion"))
    with pytest.raises(InputError, match="has none of the columns"):
        label_mutations(pd.DataFrame(BOTH, columns=COLUMNS)[COLUMNS[:3]], **GENES, significant=significant)


@given(st.text('=+-@\t\r\n ,"a1', min_size=1))
def test_no_text_becomes_a_formula_or_another_row(text):
    written = to_csv(pd.DataFrame({"=name": pd.Categorical([text]), "number": [-1.5]})).decode()

    header, (cell, number) = csv.reader(io.StringIO(written, newline=""))

    assert (header, number) == (["'=name", "number"], "-1.5")
    assert cell.lstrip()[:1] not in tuple("=+-@") or set(cell[1:]) <= set("1,")
