"""A finished run in a browser, and its layers as GeoJSON."""
