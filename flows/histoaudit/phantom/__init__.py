"""Generated cohorts whose truth is known."""
