"""Entries of a config file."""

from ascend_attn.config.store import Entry


def entry_for(device, shape, config, source="manual"):
    """One that serves `shape` and nothing else."""
    return Entry(device, {key: (value,) for key, value in shape._asdict().items()}, config, source)
