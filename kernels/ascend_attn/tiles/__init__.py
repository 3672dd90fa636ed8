"""Tile primitives: what every kernel shares, and the only code that differs by target."""
