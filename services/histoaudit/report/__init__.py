"""Audit results become one offline page."""
