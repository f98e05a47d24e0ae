# The study of "Deceptive learning in histopathology" (Shahamatdar et al.). Fill in slides.csv and regions.csv, then:
#   histoaudit run study.yaml --out results
# Paths are relative to this file. Remove any rule or task that your cohort has no column for.

profile: paper            # the paper's tables, figures and conclusions, beside the default audit's verdicts

# One row per slide. `cohort` is internal or external. `driver` is KRAS or EGFR; `histoaudit labels` derives it from a
# MAF. `origin` is primary or metastatic. `subtype` is the dominant subtype, and `patterns` lists all that are present,
# such as "acinar; solid". `annotation` is an ImageScope file with a layer Tumor and, on solid tumours, a layer Sheet.
slides: slides.csv
# One row per microdissected region, in level-0 pixels; `histoaudit regions` proposes them. `driver` is what sequencing
# found there: KRAS, EGFR or wild type, or empty if the assay failed. `patterns` is as above.
regions: regions.csv

# The cohort rules, in order. The report counts what each one costs. These columns hold yes or no.
filters:
  - {name: a second cancer, column: second_cancer, exclude: yes, by: patient, cohort: internal}
  - {name: an HRAS or NRAS mutation, column: other_ras, exclude: yes, by: patient}
  - {name: prior treatment, column: prior_treatment, exclude: yes, by: patient, cohort: external}
  - {name: no stated magnification, column: no_magnification, exclude: yes, cohort: external}
  - {name: extensive pen marks, column: pen_marks, exclude: yes, cohort: external}
  - {name: no significant KRAS or EGFR variant, column: driver, keep: [KRAS, EGFR]}

tiles: {size_px: 512, mpp: 0.5, stain: macenko}    # `reference: FILE` normalises to a slide of your own
models: [resnet18, resnet34, resnet50, shufflenet_v2]
nuclei: {model: hovernet_fast-pannuke}             # for non-commercial use; or {from: COLUMN} of your own files
seed: 0

tasks:
  kras:
    label: {from: slides, column: driver, positive: KRAS, negative: EGFR}
    within: Tumor                  # only tiles wholly inside these outlines
    region_truth: driver           # scores each sequenced region, and sets it against the slides
    region_score: median           # of a region's tiles; or one_pass, over the tiles laid side by side
    subtypes: patterns             # regresses the mutation, and the model's score, on the six subtypes
    # Three balanced sets are each tested twice. Microdissected slides are dealt apart, and tested once.
    folds: {design: paper, count: 6, repeats: 2, always_train: {origin: metastatic}}
    training: {epochs: 5, select: slide_auroc}
    # For the default audit: what the model must not depend on. An honest model also fails against a measure of the
    # very thing that it reads, such as grade. List those under `explains`, which decides nothing.
    attributes: [subtype, site]
    relies_on: nuclei              # what the model should depend on

  primary:
    label: {from: slides, column: origin, positive: primary, negative: metastatic}
    within: Tumor
    filters:
      - {name: not a solid tumour, column: subtype, keep: solid, cohort: internal}
    test_sets: {tumour sheets: Sheet}    # held-out tiles inside these outlines are also reported by themselves
    folds: {design: paper, count: 5}     # or {from: COLUMN} for your own folds, or {whole: site}
    training: {epochs: 3, select: loss}
    attributes: [site]             # add the specimen type, host organ and treatment if you have them
    relies_on: nuclei

  tumour:
    label: {from: annotation, positive: Tumor}    # wholly inside against wholly outside
    filters:
      - {name: not a primary tumour, column: origin, keep: primary}
    folds: {design: paper, count: 5}
    training: {epochs: 3, select: loss}
    attributes: [site]
    relies_on: nuclei
