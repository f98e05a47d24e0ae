"""The inference service: tiles become scores, as they are or with nuclei filled in."""
