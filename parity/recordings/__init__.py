"""Outputs that were made earlier or elsewhere, and stand where a backend does."""
