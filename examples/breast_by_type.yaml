# The study of breast.yaml, with typed nuclei. `make nuclei` trains the segmenter.
slides: ../../shared/data/breast/slides.csv
regions: ../../shared/data/breast/regions.csv
tiles: {size_px: 112, mpp: 0.5}
nuclei:
  model: ../out/consep.safetensors
  tumour: epithelial    # CoNSeP does not tell malignant epithelium from benign
  mask: [inflammatory, spindle]
tasks:
  tumour:
    label: {from: regions, column: tissue, positive: tumour}
    attributes: [site]
    relies_on: tumour nuclei
