"""The paper's rules for labelling each patient with one of two mutated genes."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from histoaudit.core.errors import InputError
from histoaudit.study.maf import CODING, SILENT, gene_key, read_mutations, read_significant
from histoaudit.study.tables import Source

RAS_FAMILY = ("KRAS", "NRAS", "HRAS")


@dataclass(frozen=True)
class LabelStep:
    rule: str
    lost: int  # patients
    left: int


@dataclass(frozen=True)
class DriverLabels:
    table: pd.DataFrame  # patient and label, sorted by patient
    patients: int  # with any row in the MAF
    steps: list[LabelStep]
    notes: list[str]


def derive_labels(mafs: Sequence[Source], positive: str, negative: str, significant: Source | None) -> DriverLabels:
    genes = gene_key(positive), gene_key(negative)
    if genes[0] == genes[1]:
        raise InputError("The positive and the negative gene must differ.", "invalid_value")
    one_is_ras = (genes[0] in RAS_FAMILY) != (genes[1] in RAS_FAMILY)
    sides = [RAS_FAMILY if one_is_ras and gene in RAS_FAMILY else (gene,) for gene in genes]
    allowed = None if significant is None else read_significant(significant, genes)
    mutations = read_mutations(mafs, [*sides[0], *sides[1]], needs_names=allowed is not None)
    variants = mutations.variants
    coding = variants[variants["effect"] == CODING]
    first, second = (set(coding["patient"][coding["gene"].isin(side)]) for side in sides)
    rules = {
        f"No variant in {genes[0]} or {genes[1]}": variants["gene"].isin(genes),
        "Only silent or intronic variants": variants["effect"] != SILENT,
        "Only other non-coding variants": variants["effect"] == CODING,
        f"Mutated in both {'/'.join(sides[0])} and {'/'.join(sides[1])}": ~variants["patient"].isin(first & second),
    }
    if allowed is not None:
        written = zip(variants["gene"], variants["names"], strict=True)
        is_listed = [not names.isdisjoint(allowed.get(gene, ())) for gene, names in written]
        rules["No variant on the list of significant ones"] = pd.Series(is_listed, variants.index, bool)
    kept, steps, left = pd.Series(True, variants.index), [], len(mutations.patients)
    for rule, passes in rules.items():
        kept &= passes
        before, left = left, variants["patient"][kept].nunique()
        steps.append(LabelStep(rule, before - left, left))
    if absent := [gene for gene in genes if not (variants["gene"] == gene).any()]:
        where = "The MAF" if len(mafs) > 1 or isinstance(mafs[0], pd.DataFrame) else f"{mafs[0]}:"
        raise InputError(f"{where} has no row for the gene '{absent[0]}'. Check its HGNC symbol.", "one_class")
    table = variants[kept].drop_duplicates("patient").sort_values("patient", ignore_index=True)
    notes = [f"No patient is left with the label {gene}." for gene in genes if not (table["gene"] == gene).any()]
    if allowed is None:
        notes.append("Every coding variant counted. The paper kept only clinically significant ones, from a list.")
    if mutations.empty_files:
        notes.append(f"Files without a row: {mutations.empty_files}.")
    return DriverLabels(table[["patient"]].assign(label=table["gene"]), len(mutations.patients), steps, notes)
