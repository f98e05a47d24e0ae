"""The statistics service: scores become checks and a verdict."""
