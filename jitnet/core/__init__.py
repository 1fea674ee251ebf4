"""Errors, registries, compilation and threads."""
