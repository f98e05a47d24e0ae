# Adenocarcinoma against benign tissue in 711 biopsy fields (EBHI-Seg, Shi et al., Frontiers in Medicine 2023).
# Nuclei are too small to see here, so the expected feature is the authors' gland masks.
slides: ../../shared/data/colon/slides.csv
tiles: {size_px: 112, mpp: 2.0}
folds: 3
sampling: {masking_tiles: 4, saliency_tiles: 1}
tasks:
  tumour:
    label: {from: slides, column: tissue, positive: tumour}
    relies_on: gland_mask
