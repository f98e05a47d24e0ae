"""The histoaudit command."""
