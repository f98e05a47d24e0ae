"""The attribution service: which pixels a model's call rests on."""
