"""The segmentation service: where the nuclei are."""
