# A frozen DINOv2 with an attention head, on the 711 biopsy fields of colon_glands.yaml. Each field is a bag of 4 tiles.
slides: ../../shared/data/colon/slides.csv
tiles: {size_px: 112, mpp: 2.0}
models:
  - {name: dinov2, encoder: facebook/dinov2-small, head: attention, input_px: 112}
folds: 3
sampling: {bag_tiles: 1}
tasks:
  tumour:
    label: {from: slides, column: tissue, positive: tumour}
    attributes: [sharpness]
    explains: [amount_of_stain]
    relies_on: gland_mask
  polyp:  # it takes the first task's features
    label: {from: slides, column: diagnosis, positive: polyp, negative: normal}
