"""The Triton kernels. Each is one algorithm for every target, written in the tile primitives."""
