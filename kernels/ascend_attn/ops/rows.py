"""The row ops."""

from ascend_attn.launchers import rows
from ascend_attn.ops.registry import define, refuse_gradients
from ascend_attn.problems.rows import absmax_outputs, normalize_output, softmax_output

softmax = define("softmax(Tensor x) -> Tensor", rows.softmax, softmax_output)
normalize_rows = define(
    'normalize_rows(Tensor x, Tensor? weight=None, *, str kind="l2") -> Tensor',
    rows.normalize_rows,
    normalize_output,
)
quantize_absmax = define(
    "quantize_absmax(Tensor x, *, SymInt? block=None) -> (Tensor, Tensor)",
    rows.quantize_absmax,
    absmax_outputs,
)
for _op in (softmax, normalize_rows, quantize_absmax):
    refuse_gradients(_op)
