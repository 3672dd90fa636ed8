"""vllm-ascend with no NPU, for `vllm_worker`.

Its platform, configuration, cache allocator, metadata builder and attention layer are the installed
ones, on CPU tensors. torch_npu is a mock whose only working op writes the cache. The scheduler and
the model runner do not run: `serve` hands out pages and takes their place.
"""

import contextlib
import importlib.abc
import importlib.machinery
import itertools
import sys
import tempfile
from unittest import mock

import torch

from support import vllm_models

# The first three need an NPU. vllm-ascend imports the others for models that are not used here.
MOCKED = ("torch_npu", "fla_npu", "triton.language.extra.cann", "torchvision", "scipy", "httpx")


class Mocks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(name == root or name.startswith(f"{root}.") for root in MOCKED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


def write_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode, scatter_mode=None):
    for new, cache in ((key, key_cache), (value, value_cache)):
        by_token = cache.transpose(1, 2) if scatter_mode == "NHSD" else cache
        page = by_token.shape[1]
        by_token[slot_mapping // page, slot_mapping % page] = new


sys.meta_path.insert(0, Mocks())
torch_npu = importlib.import_module("torch_npu")
torch_npu.npu_scatter_pa_kv_cache = torch.ops._C_ascend.npu_scatter_pa_kv_cache = write_cache
torch.utils.rename_privateuse1_backend("npu")
torch.npu = torch_npu.npu
torch.npu.is_available.return_value = False
torch.npu.Event, torch.npu.Stream = type("Event", (), {}), type("Stream", (), {})
CPU = torch.device("cpu")
PAGE = 128


@contextlib.contextmanager
def configured(**settings):
    from vllm import ModelRegistry
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.selector import _cached_get_attn_backend

    _cached_get_attn_backend.cache_clear()
    with tempfile.TemporaryDirectory() as folder:
        vllm_models.save("plain", folder, max_position_embeddings=2048)
        arguments = EngineArgs(
            folder, skip_tokenizer_init=True, dtype="float16", max_num_seqs=4, **settings
        )
        # Given a class, vLLM does not start another Python to inspect it.
        ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), set_default_torch_dtype(torch.float16):
            yield config


def make_layer(config, index=0, head=64, **options):
    from vllm.model_executor.layers.attention import Attention

    name = f"model.layers.{index}.attn"
    return Attention(
        4, head, head**-0.5, 2, cache_config=config.cache_config, prefix=name, **options
    )


def start(layer=None, replaced=None, **settings):
    """The module that serves a layer. `replaced` sets attributes of the finished configuration."""
    with configured(**settings) as config:
        vars(config).update(replaced or {})
        return type(make_layer(config, **layer or {}).impl).__module__


def choose(**layer):
    from vllm.v1.attention.selector import get_attn_backend

    with configured():
        return get_attn_backend(64, torch.float16, "auto", **layer).__module__


def install_with_release(version):
    import ascend_attn_vllm

    with mock.patch("importlib.metadata.version", {"vllm": "0.35.0", "vllm-ascend": version}.get):
        ascend_attn_vllm.load()


def start_on_310p():
    from vllm_ascend import platform
    from vllm_ascend.device.hardware import AscendDeviceType
    from vllm_ascend.device.hardware_profile import get_hardware_profile

    profile = get_hardware_profile(AscendDeviceType._310P)
    on_310p = mock.patch.object(platform, "get_current_hardware_profile", lambda: profile)
    with configured() as config, on_310p:
        make_layer(config)


def allocate(config, layout):
    """What the engine and the model runner do between building the model and the first step."""
    from vllm.v1.attention.backends.utils import record_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, get_kv_cache_configs
    from vllm.v1.worker.gpu.attn_utils import init_attn_backend
    from vllm_ascend.worker.v2 import attn_utils

    record_kv_cache_layout(config.cache_config, layout)
    layers = attn_utils.get_kv_cache_layer_configs(config)
    cache_groups = get_global_kv_cache_groups(config, [layers])
    (cache_config,) = get_kv_cache_configs(config, [layers], [1 << 25], cache_groups)
    groups, graphs, pages = init_attn_backend(cache_config, config, CPU)
    resolved = config.cache_config.get_resolved_kv_cache_layout()
    caches = attn_utils.allocate_kv_cache_main(cache_config, CPU, resolved, pages)
    for name, cache in caches.items():
        config.compilation_config.static_forward_context[name].kv_cache = cache
        for part in cache:
            part.fill_(torch.nan)
    return cache_config, groups, graphs


def serve(q, k, v, steps, layout, **options):
    """Run one layer on [requests, S, H, D]. A step maps requests to counts of new tokens."""
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm_ascend.attention.attention_v1 import AscendAttentionState
    from vllm_ascend.worker.v2.attn_utils import build_attn_metadata

    with configured() as config, torch.inference_mode():
        layer = make_layer(config, head=q.shape[-1], **options)
        cache_config, groups, graphs = allocate(config, layout)
        table = torch.zeros(len(q), 2048 // PAGE, dtype=torch.int32)
        table[:, :2] = 1 + torch.randperm(2 * len(q)).view(-1, 2)
        done, out = [0] * len(q), torch.full_like(q, torch.nan)
        for step in steps:
            rows = torch.tensor([r for r, count in step.items() for _ in range(count)])
            at = torch.cat([done[r] + torch.arange(count) for r, count in step.items()])
            for r, count in step.items():
                done[r] += count
            starts = torch.tensor([0, *itertools.accumulate(step.values())], dtype=torch.int32)
            lengths = torch.tensor([done[r] for r in step], dtype=torch.int32)
            slots = table[rows, at // PAGE] * PAGE + at % PAGE
            metadata = build_attn_metadata(
                attn_groups=groups,
                num_reqs=len(step),
                num_tokens=len(rows),
                num_input_tokens=len(rows) + 3,
                query_start_loc_gpu=starts,
                query_start_loc_cpu=starts,
                max_query_len=max(step.values()),
                seq_lens=lengths,
                seq_lens_np=lengths.numpy(),
                max_seq_len=config.model_config.max_model_len,
                block_tables=[table[list(step)]],
                slot_mappings=slots[None].int(),
                kv_cache_config=cache_config,
                attn_state=AscendAttentionState.ChunkedPrefill,
                is_prefilling=starts.diff() > 1,
            )
            layers = config.compilation_config.static_forward_context
            # Piecewise graphs pad the tokens.
            padded = [
                torch.nn.functional.pad(x[rows, at].flatten(1), (0, 0, 0, 3), value=torch.nan)
                for x in (q, k, v)
            ]
            layer.use_direct_call = True  # vLLM's op is registered for NPU tensors only.
            with override_forward_context(ForwardContext(layers, metadata, {})):
                out[rows, at] = layer(*padded)[: len(rows)].view(-1, *q.shape[2:])
        mode = config.compilation_config.resolve_cudagraph_mode_and_sizes(
            graphs.min_cg_support, graphs.min_cg_attn_backend
        )
    return out, mode.name
