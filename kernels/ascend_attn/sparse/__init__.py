"""Block masks, and choosing their blocks."""
