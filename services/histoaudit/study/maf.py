"""Reads the variants of a few genes from mutation annotation files, and lists of significant variants."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.columns import mapped, patients_in
from histoaudit.study.tables import Source, Table, first_line, open_table
from histoaudit.study.text import column_key, folded, is_unknown, listed

GENE, SAMPLE, CLASSIFICATION = "Hugo_Symbol", "Tumor_Sample_Barcode", "Variant_Classification"
NAME_COLUMNS = ("HGVSp_Short", "HGVSp", "Protein_Change", "HGVSc", "COSMIC")
SILENT, NON_CODING, CODING = "silent", "non-coding", "coding"
CLASSIFICATIONS = {
    SILENT: "Silent Intron",
    NON_CODING: "3'UTR 5'UTR 3'Flank 5'Flank IGR RNA lincRNA",
    CODING: "Missense_Mutation Nonsense_Mutation Nonstop_Mutation Frame_Shift_Del Frame_Shift_Ins In_Frame_Del "
    "In_Frame_Ins Splice_Site Splice_Region Translation_Start_Site Targeted_Region De_novo_Start_InFrame "
    "De_novo_Start_OutOfFrame Start_Codon_SNP Start_Codon_Del Start_Codon_Ins Stop_Codon_Del Stop_Codon_Ins "
    "Missense Nonsense Nonstop",
}
EFFECTS = {column_key(name): effect for effect, names in CLASSIFICATIONS.items() for name in names.split()}
VARIANT_KEY = re.compile(r"(c\.[*-]?|cos[mv]|[a-z]{1,3}|\*)[0-9][a-z0-9_*=?>+-]*")
SUBSTITUTION = re.compile(r"(?P<codon>[a-z]\d+)[a-z]")


@dataclass(frozen=True)
class Mutations:
    patients: frozenset[str]  # all who have a row, in any gene
    variants: pd.DataFrame  # patient, gene, effect and names: the set of ways in which the variant is written
    empty_files: int


def gene_key(name: str) -> str:
    return folded(name).upper()


def read_mutations(sources: Sequence[Source], genes: Collection[str], needs_names: bool) -> Mutations:
    """Among several files, one with no rows is a sample in which nothing was found."""
    patients: set[str] = set()
    parts = []
    for source in sources:
        try:
            table = _calls(open_table(source, "MAF", (GENE, SAMPLE, CLASSIFICATION), NAME_COLUMNS * needs_names))
        except InputError as error:
            if error.reason == "empty_table" and len(sources) > 1:
                continue
            raise
        if needs_names and not any(map(table.has, NAME_COLUMNS)):
            raise InputError(
                f"{table.source}: has none of the columns {listed(NAME_COLUMNS)}, so its variants cannot be "
                "compared with the list. Annotate it, for instance with vcf2maf.",
                "missing_column",
            )
        patient, gene = patients_in(table, SAMPLE).astype(str), mapped(table.column(GENE), gene_key).astype(str)
        patients.update(patient.unique())
        wanted = gene.isin(genes)
        rows = Table(table.source, table.cells[wanted], table.headings)
        columns = {"patient": patient[wanted], "gene": gene[wanted], "effect": _effects(rows), "names": _names(rows)}
        parts.append(pd.DataFrame(columns))
    if not parts:
        raise InputError("No MAF has a row under its header. Check the files.", "empty_table")
    return Mutations(frozenset(patients), pd.concat(parts, ignore_index=True), len(sources) - len(parts))


def read_significant(source: Source, genes: Collection[str]) -> dict[str, set[str]]:
    """The listed variants of each of the genes."""
    table = open_table(source, "list of significant variants", ("gene", "variant"))
    gene, variant = table.filled("gene").map(gene_key), table.filled("variant")
    if absent := [name for name in genes if not (gene == name).any()]:
        raise InputError(
            f"{table.source}: lists no variant of {listed(absent)}, so no patient could have that label. Add some.",
            "one_class",
        )
    keys = variant[gene.isin(genes)].map(_variant_keys)
    if (unclear := keys.map(lambda found: not (found and all(map(VARIANT_KEY.fullmatch, found))))).any():
        line = first_line(unclear)
        remedy = "Write a change such as G12C, E746_A750del or c.34G>T, a codon such as G12, or a COSMIC id."
        raise table.error(line, f"{variant[line]!r} is not a variant. {remedy}", "invalid_value")
    return {name: set(keys[gene == name].explode()) for name in genes}


def _calls(table: Table) -> Table:
    """Files that were joined end to end repeat their comments and their header."""
    remarks = table.cells.iloc[:, 0].astype(str).str.startswith("#") & (table.column(CLASSIFICATION) == "")
    headers = mapped(table.column(GENE), lambda text: column_key(text) == column_key(GENE))
    return Table(table.source, table.cells[~remarks & ~headers], table.headings)


def _effects(rows: Table) -> pd.Series:
    typed = rows.filled(CLASSIFICATION)
    effects = typed.map(lambda text: EFFECTS.get(column_key(folded(text)).replace("\u2019", "'")))
    if effects.isna().any():
        line = first_line(effects.isna())
        raise rows.error(
            line,
            f"'{typed[line]}' is not a {CLASSIFICATION} of the MAF standard, such as Missense_Mutation or Silent. "
            "Correct it, or remove the row.",
            "unknown_class",
        )
    return effects


def _names(rows: Table) -> pd.Series:
    names = []
    for cells in zip(*map(rows.optional, NAME_COLUMNS), strict=True):
        keys = {key for cell in cells for key in _variant_keys(cell)}
        names.append(keys | {found["codon"] for key in keys if (found := SUBSTITUTION.fullmatch(key))})
    return pd.Series(names, rows.cells.index, object)


def _variant_keys(cell: str) -> list[str]:
    """p.(G12C), p.G12C and g12c are the same."""
    parts = (folded(part) for part in re.split("[;,|]", cell) if not is_unknown(part))
    return [re.sub(r"^p\.|[() ]", "", part) for part in parts]
