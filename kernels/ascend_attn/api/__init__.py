"""The public functions: Python's types in, one `torch.ops.ascend_attn` call each."""
