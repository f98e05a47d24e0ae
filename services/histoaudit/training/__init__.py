"""The training service: labelled tiles become a fold's model."""
