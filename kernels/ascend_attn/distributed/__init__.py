"""Context parallelism on `torch.distributed`: one sequence, sharded over several devices."""

from ascend_attn.distributed.attention import context_parallel_attention

__all__ = ["context_parallel_attention"]
