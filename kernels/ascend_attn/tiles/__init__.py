"""Tile primitives: the pieces that every kernel shares, and the only code that differs by target."""
