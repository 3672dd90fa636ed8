"""Attention backends for vLLM and vllm-ascend. `VLLM_USE_ASCEND_ATTN=1` selects them."""
