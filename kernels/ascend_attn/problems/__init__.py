"""Checking calls. Nothing here launches a kernel, and sizes may be symbolic."""
