"""Executing the last output of Huawei's compiler on a CPU. docs/emulator.md describes the model."""
