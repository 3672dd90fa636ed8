"""Searching for configs: by timing them on a device, or by the compiler and the timeline."""
