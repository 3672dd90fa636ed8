"""Kernels in which the cube and the vector cores each have a loop of their own. For A2 and A3."""
