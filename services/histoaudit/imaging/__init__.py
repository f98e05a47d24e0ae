"""Pixels: slide readers, stain, filters and edits."""
