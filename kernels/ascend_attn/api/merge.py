"""Merging partial results."""
