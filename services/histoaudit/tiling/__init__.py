"""The tiling service: a slide and a recipe become stored tiles."""
