"""Hooks into model libraries. Each submodule imports its library, and this package none."""
