"""Huawei's compiler without an NPU: recording real launches, compiling them, reading the result."""
