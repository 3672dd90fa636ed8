"""Modelling how long the compiler's output takes, pipe by pipe. docs/timeline.md has the method."""
