"""The public surface as released. An entry may gain a keyword with a default, nothing else."""

import inspect

import pytest
import torch

import ascend_attn

GEOMETRY = "causal=False, align='top_left', scale=None, window=None"
SIGNATURES = {
    "flash_attention": f"(q, k, v, attn_mask=None, *, {GEOMETRY}, softcap=None, alibi_slopes=None, "
    "sinks=None, layout='BHSD', return_lse=False)",
    "int8_attention": f"(q, k, v, attn_mask=None, *, {GEOMETRY}, pv='int8', layout='BHSD', "
    "return_lse=False)",
    "quantize_kv": "(k, v, key_mask=None, *, pv='int8', layout='BHSD')",
    "int8_attention_prequantized": f"(q, kv, attn_mask=None, *, {GEOMETRY}, layout='BHSD', "
    "return_lse=False)",
    "warmup": "(function, *args, **options)",
}
OP_GEOMETRY = (
    'bool causal=False, str align="top_left", SymInt offset=0, float? scale=None, '
    'SymInt? window_left=None, SymInt? window_right=None, str layout="BHSD"'
)
SCHEMAS = {
    "flash_attention": "(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    f"Tensor? alibi_slopes=None, Tensor? sinks=None, *, {OP_GEOMETRY}, float? softcap=None) "
    "-> (Tensor, Tensor)",
    "int8_attention": f"(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, *, {OP_GEOMETRY}, "
    'str pv="int8") -> (Tensor, Tensor)',
    "quantize_kv": '(Tensor k, Tensor v, Tensor? key_mask=None, *, str pv="int8", '
    'str layout="BHSD") -> Tensor[]',
    "int8_attention_prequantized": "(Tensor q, Tensor[] kv, Tensor? attn_mask=None, "
    f"*, {OP_GEOMETRY}) -> (Tensor, Tensor)",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(ascend_attn, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[name]


@pytest.mark.parametrize("name", SCHEMAS)
def test_schema(name):
    schema = getattr(torch.ops.ascend_attn, name).default._schema
    assert str(schema) == f"ascend_attn::{name}{SCHEMAS[name]}"
