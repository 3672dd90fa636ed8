"""vLLM's engine on the CPU, for `vllm_worker`.

PyPI's wheel is a CUDA build, so the CPU build's C++ bookkeeping ops are written here in Python.
None of them is attention. The backend arrives as a user's does, through the entry point.
"""

import contextlib
import gc
import importlib
import tempfile
from unittest import mock

import torch
from vllm import LLM, ModelRegistry, SamplingParams, _cpu_ops, envs
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.models.registry import _VLLM_MODELS
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from ascend_attn.integrations.vllm import attention
from support import vllm_models

torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
torch.library.impl("_C::init_cpu_memory_env", "CompositeImplicitAutograd", lambda nodes: None)
# On x86, vLLM takes a model runner that needs triton-cpu.
CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
# vLLM's batch-invariant matmuls and norms are kernels for a GPU.
batch_invariant.enable_batch_invariant_mode = lambda: None
sampled_logits = []


def stand_in(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def spans(requests, starts):
    """Each request's row in the batch, its row in vLLM's state, and its tokens."""
    bounds = starts.tolist()
    return [(i, r, slice(bounds[i], bounds[i + 1])) for i, r in enumerate(requests.tolist())]


@stand_in
def gather_block_table_cpu(table, out, requests, counts, rows):
    out[:rows] = 0
    out[: len(requests)] = table[requests.long()]


@stand_in
def compute_slot_mapping_cpu(table, out, requests, starts, positions, page, enabled, padding):
    out[:] = padding
    for _, r, span in spans(requests, starts):
        out[span] = table[r, positions[span] // page] * page + positions[span] % page


@stand_in
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt_lengths, computed):
    for _, r, span in spans(requests, starts):
        if computed[r] < prompt_lengths[r]:
            ids[span] = tokens[r, int(computed[r]) :][: span.stop - span.start]


@stand_in
def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths[:] = 0
    for i, r, span in spans(requests, starts):
        lengths[i] = computed[r] + span.stop - span.start
        positions[span] = torch.arange(computed[r], lengths[i])


@stand_in
def combine_sampled_and_draft_tokens_cpu(ids, requests, last, starts, lengths, prompt_lengths, *_):
    for i, r, span in spans(requests, starts):
        if lengths[i] > prompt_lengths[r]:
            ids[span.stop - 1] = last[r].item()
    return starts[1 : len(requests) + 1].long() - 1


@stand_in
def post_update_cpu(requests, computed, last, bins, new, counts, rejected, starts, tokens, totals):
    for i, r, span in spans(requests, starts):
        computed[r] += span.stop - span.start
        if counts[i]:
            last[r] = tokens[r, int(totals[r])] = new[i, 0]
            totals[r] += 1


@stand_in
def gumbel_sample_cpu(logits, *args, **kwargs):
    sampled_logits.append(logits.float().clone())
    return logits.argmax(-1)


SETTINGS = {
    "skip_tokenizer_init": True,
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 23,
    "gpu_memory_utilization": 0.05,
    "distributed_executor_backend": "uni",
    "kernel_config": {"enable_jit_warmup": False},  # It runs every op of the sampler.
    "compilation_config": {"custom_ops": ["none"]},
}


@contextlib.contextmanager
def engine(name, changes=(), variables=(), **settings):
    envs.disable_envs_cache()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict("os.environ", variables):
        model = vllm_models.save(name, folder, **dict(changes))
        # Given a class, vLLM does not start another Python to inspect it.
        module, cls = _VLLM_MODELS[type(model).__name__]
        module = importlib.import_module(f"vllm.model_executor.models.{module}")
        ModelRegistry.register_model(type(model).__name__, getattr(module, cls))
        gc.freeze()  # vLLM collects garbage many times, which takes seconds over all its modules.
        try:
            yield model, LLM(folder, **SETTINGS | settings)
        finally:
            cleanup_dist_env_and_memory()


def start(**settings):
    with engine("plain", **settings):
        pass


def generate(name, rounds, count, **settings):
    """Serve each round of prompts as one batch, and say what eager attention gives too."""
    sampling = SamplingParams(temperature=0, max_tokens=count, detokenize=False)
    calls, real = [], attention.paged_attention

    def record(q, k_cache, v_cache, lengths, table, *, cu_seqlens_q, **options):
        calls.append(
            {
                "queries": cu_seqlens_q.diff().tolist(),
                "keys": lengths.tolist(),
                "capacity": table.shape[1] * k_cache.shape[1],
                "head": q.shape[-1],
                "batch_invariant": options["batch_invariant"],
                "heads_first": k_cache.stride(2) > k_cache.stride(1),
            }
        )
        return real(q, k_cache, v_cache, lengths, table, cu_seqlens_q=cu_seqlens_q, **options)

    spy = mock.patch.object(attention, "paged_attention", record)
    with engine(name, **settings) as (model, llm), spy:
        sampled_logits.clear()
        results = []
        for prompts in rounds:
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            results += llm.generate(requests, sampling, use_tqdm=False)
    eager = [vllm_models.greedy(model, result.prompt_token_ids, count) for result in results]
    # The sampler's rows come in the scheduler's order, so each of eager's takes the nearest.
    wanted = torch.cat([logits for _, logits in eager])
    errors = (wanted[:, None] - torch.cat(sampled_logits)).norm(dim=-1).amin(1)
    return {
        "tokens": [list(result.outputs[0].token_ids) for result in results],
        "eager": [tokens for tokens, _ in eager],
        "error": float((errors / wanted.norm(dim=-1)).max()),
        "cached": [result.num_cached_tokens for result in results],
        "calls": calls,
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "compile_key": list(envs.compile_factors()),
    }
