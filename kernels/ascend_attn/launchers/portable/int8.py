"""Launching the portable int8 attention kernel."""

import functools
from collections.abc import Callable

from ascend_attn.config.shapes import MASKS, Config, Tunable
from ascend_attn.devices import Device
from ascend_attn.devices.descriptors import describe_blocks
from ascend_attn.kernels.int8 import int8_forward
from ascend_attn.launchers.arguments.inputs import Planned, shapes_of, with_result
from ascend_attn.launchers.arguments.scores import Scores
from ascend_attn.launchers.arguments.strides import rows_records
from ascend_attn.launchers.call import Call
from ascend_attn.launchers.loop import Loop, choose_loop
from ascend_attn.launchers.plan import Tuned
from ascend_attn.launchers.quantize import QueriesQuantizer, buffer_records, stored_pointers
from ascend_attn.launchers.redo import with_redo
from ascend_attn.problems.int8 import HEAD_DIMS, KEY_TILE, Quantized
from ascend_attn.problems.options import Inputs, Result
from ascend_attn.tiles.convert import Conversions
from ascend_attn.tiles.quantize import Int8Keys, Int8Queries, Int8Values

INT8 = {
    pv: Tunable(
        name,
        block_m=(16, 32, 64, 128, 256),
        block_n=(KEY_TILE, 2 * KEY_TILE),
        head_dims=HEAD_DIMS,
        masks=tuple(kind for kind in MASKS if kind != "bias"),
        has_flags=True,
    )
    for pv, name in {"int8": "int8_attention", "float": "int8_attention_float_pv"}.items()
}


def _bind(
    device: Device, call: Call, like: Inputs, queries: QueriesQuantizer, given: Config
) -> Callable[[Inputs, Result], None]:
    problem, lowering = call.problem, device.lowering
    loop = choose_loop(lowering, call, given)
    config, scores = loop.config, Scores(device, call, loop, like)
    k, v = buffer_records(lowering, problem.keys, problem.options.pv, loop.load, loop.ahead)
    # Whole blocks for this kernel and for the quantiser, whose blocks divide a key tile.
    q = Int8Queries(TILE=max(config.block_m, KEY_TILE))
    out = rows_records(lowering, problem.layout, {}, out=problem.empty_outputs(like.q)[0])["out"]

    def bind(loop: Loop, scores: Scores) -> Callable[..., object]:
        return device.bind(
            int8_forward,
            "cube",
            loop.options,
            q=q,
            k=k,
            v=v,
            out=out._replace(COLS=v.COLS),
            **scores.records,
            convert=Conversions(lowering.to_float, lowering.to_int),
            STAGES=loop.options.get("num_stages", 1 if lowering.on_cube else 3),
        )

    launch = bind(loop, scores)
    if loop.redo:
        first = choose_loop(lowering, call._replace(unshifted=True), given)
        quick = bind(first, Scores(device, call, first, like))
        launch = with_redo(device, problem, config, quick, launch)
    quantize_q = queries.tuned(q)
    v_block = (v.COLS, KEY_TILE) if v.TRANSPOSED else (KEY_TILE, v.COLS)

    def fill(x: Inputs, result: Result) -> None:
        if x.block_tiles is not None and problem.options.block_k < KEY_TILE:
            x = x._replace(block_tiles=x.block_tiles.repeat(1, 1, 2))  # As wide as a tile.
        kv = Quantized._make(x.kv)
        stored = stored_pointers(kv, problem.options.pv)
        if loop.load == "descriptor":
            stored[Int8Keys.ptr] = describe_blocks(kv.k, KEY_TILE, k.COLS)
            stored[Int8Values.ptr] = describe_blocks(kv.v, *v_block)
        if call.key_bias:
            stored[Int8Keys.bias_ptr] = kv.key_bias
        q, scale, shift = quantize_q(x, kv.k_mean)
        pointers = stored | scores.pointers(x)
        launch(pointers, q=q, q_scale=scale, q_shift=shift, out=result[0], lse=result[1])

    return fill


def plan_int8_forward(device: Device, call: Call, x: Inputs) -> Planned[Result]:
    """It takes the quantised keys and values from `x.kv`."""
    keys, tunable = call.problem.keys, INT8[str(call.problem.options.pv)]
    shape = tunable.shape(keys.dtype, keys.widest, call.mask_bucket, call.lengths.typical)
    queries = QueriesQuantizer(device, call.problem, x.q)
    bind = functools.partial(_bind, device, call, shapes_of(x), queries)
    return with_result(device, call.problem, x, Tuned(device, shape, bind))
