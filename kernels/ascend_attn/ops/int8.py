"""The int8 attention ops."""

from torch import Tensor

from ascend_attn.launchers import int8, quantize
from ascend_attn.ops.flash import PACKED_GEOMETRY, SEQUENCES
from ascend_attn.ops.registry import GEOMETRY, define, fake_attention, refuse_gradients


def _fake_quantize_kv(
    k: Tensor, v: Tensor, key_mask: Tensor | None = None, *, pv: str = "int8", layout: str = "BHSD"
) -> list[Tensor]:
    keys = quantize.check(k, v, key_mask, pv=pv, layout=layout)
    return list(quantize.Packed.empty(k, keys, pv, key_mask))


int8_attention = define(
    "int8_attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask=None, "
    f'*, {GEOMETRY}, str pv="int8") -> (Tensor, Tensor)',
    int8.int8_attention,
    fake_attention(int8.check),
    autocast=3,
)
int8_attention_varlen = define(
    f"int8_attention_varlen(Tensor q, Tensor k, Tensor v, {SEQUENCES}, "
    f'*, {PACKED_GEOMETRY}, str pv="int8") -> (Tensor, Tensor)',
    int8.int8_attention_varlen,
    fake_attention(int8.check_varlen),
    autocast=3,
)
quantize_kv = define(
    'quantize_kv(Tensor k, Tensor v, Tensor? key_mask=None, *, str pv="int8", str layout="BHSD") '
    "-> Tensor[]",
    lambda *tensors, **options: list(quantize.quantize_kv(*tensors, **options)),
    _fake_quantize_kv,
    autocast=2,
)
int8_attention_prequantized = define(
    "int8_attention_prequantized(Tensor q, Tensor[] kv, Tensor? attn_mask=None, "
    f"*, {GEOMETRY}) -> (Tensor, Tensor)",
    int8.int8_attention_prequantized,
    fake_attention(int8.check_prequantized),
    autocast=1,
)
for _op in (int8_attention, int8_attention_varlen, quantize_kv, int8_attention_prequantized):
    refuse_gradients(_op)
