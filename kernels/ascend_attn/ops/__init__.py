"""The `torch.ops.ascend_attn` ops.

A schema has no unions, so `align` is a name and an integer `offset`, and `window` is two integers.
"""
