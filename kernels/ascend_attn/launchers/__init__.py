"""Launchers: check the arguments, pick a config, allocate the outputs and launch the kernels."""
