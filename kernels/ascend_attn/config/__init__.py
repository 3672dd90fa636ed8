"""Configs: what they are, where they are kept and how they are looked up."""
