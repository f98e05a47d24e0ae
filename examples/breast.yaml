# Tumour against other tissue in 120 TCGA breast fields (BRCA-M2C, Abousamra et al., ICCV 2021).
# The data are not part of this repository; docs/results.md says how the tables were made.
slides: ../../shared/data/breast/slides.csv
regions: ../../shared/data/breast/regions.csv
tiles: {size_px: 112, mpp: 0.5}
models: [resnet18]
folds: 5
tasks:
  tumour:
    label: {from: regions, column: tissue, positive: tumour}
    attributes: [site]
    relies_on: nuclei
