"""Launching int8 attention."""

from collections.abc import Callable

from ascend_attn.config.shapes import MASKS, Config, Tunable
from ascend_attn.devices import Device
from ascend_attn.devices.descriptors import describe_blocks
from ascend_attn.kernels.int8 import int8_forward
from ascend_attn.launchers import masks, records
from ascend_attn.launchers.inputs import Run, shapes_of, with_seen_keys, without_keys
from ascend_attn.launchers.loop import Call, choose_loop
from ascend_attn.launchers.plan import Tuned
from ascend_attn.launchers.quantize import KeysQuantizer, QueriesQuantizer, buffer_records
from ascend_attn.launchers.redo import Launch, with_redo
from ascend_attn.launchers.sequences import Pass, bind_tables
from ascend_attn.launchers.strides import rows_records
from ascend_attn.problems.attention import Problem
from ascend_attn.problems.int8 import HEAD_DIMS, KEY_TILE, Quantized, Quantizing
from ascend_attn.problems.options import Inputs, Result
from ascend_attn.tiles.convert import Conversions
from ascend_attn.tiles.quantize import Int8Queries

INT8 = {
    pv: Tunable(
        name,
        block_m=(16, 32, 64, 128, 256),
        block_n=(KEY_TILE, 2 * KEY_TILE),
        head_dims=HEAD_DIMS,
        masks=tuple(kind for kind in MASKS if kind != "bias"),
        needs_block_n=False,
    )
    for pv, name in {"int8": "int8_attention", "float": "int8_attention_float_pv"}.items()
}


class _Int8:
    """The plan for attending to quantised keys. With `key_bias`, they bring their own key mask."""

    def __init__(self, device: Device, problem: Problem, x: Inputs, key_bias: bool = False) -> None:
        self._device, self._problem, self._like = device, problem, shapes_of(x)
        self._key_bias, self._queries = key_bias, QueriesQuantizer(device, problem, x.q)
        keys, longest = problem.keys, problem.options.max_seqlen_k
        kinds = masks.mask_kind(problem, x.attn_mask), "key" if key_bias else "none"
        typical = keys.length if longest is None else longest
        tunable = INT8[str(problem.options.pv)]
        shape = tunable.shape(keys.dtype, keys.widest, max(kinds, key=MASKS.index), typical)
        self._call = Call.of("int8", problem, x, Pass(1, keys.length, typical))
        self._run = Tuned(device, shape, self._bind)

    def _bind(self, given: Config) -> Callable[..., None]:
        device, problem, lowering = self._device, self._problem, self._device.lowering
        loop = choose_loop(lowering, self._call, given)
        config, load = loop.config, loop.load
        k, v = buffer_records(lowering, problem.keys, problem.options.pv, load)
        # Whole blocks for this kernel and for the quantiser, whose blocks divide a key tile.
        q = Int8Queries(TILE=max(config.block_m, KEY_TILE))
        out = rows_records(lowering, problem.layout, {}, out=problem.empty_outputs(self._like.q)[0])

        def bind(call: Call) -> Launch:
            loop = choose_loop(lowering, call, given)
            return device.bind(
                int8_forward,
                "cube",
                loop.options,
                q=q,
                k=k,
                v=v,
                out=out["out"]._replace(COLS=v.COLS),
                **records.loop_records(lowering, call, loop, self._like),
                convert=Conversions(lowering.to_float, lowering.to_int),
                STAGES=loop.options.get("num_stages", 1 if lowering.on_cube else 3),
            )

        launch = bind(self._call)
        if loop.redo:
            quick = bind(self._call._replace(unshifted=True))
            launch = with_redo(device, problem, config, quick, launch)
        quantize_q = self._queries.tuned(q)
        tables = bind_tables(device, problem, config.block_m, self._call.lengths)
        v_block = (v.COLS, KEY_TILE) if v.TRANSPOSED else (KEY_TILE, v.COLS)

        def run(x: Inputs, kv: Quantized, result: Result) -> None:
            stored = {"k": kv.k, "v": kv.v, "k_scale": kv.k_scale}
            if load == "descriptor":
                stored["k"] = describe_blocks(kv.k, KEY_TILE, k.COLS)
                stored["v"] = describe_blocks(kv.v, *v_block)
            if problem.options.pv == "int8":
                stored |= {"v_scale": kv.v_scale, "v_sums": kv.v_sums}
                stored |= {"v_size": kv.v_size, "v_mean": kv.v_mean}
            launch(
                **quantize_q(x, kv.k_mean),
                **stored,
                k_bias=kv.key_bias if self._key_bias else None,
                out=result[0],
                lse=result[1],
                **masks.bias_pointers(device, problem, x, config),
                **tables(x),
            )

        return run

    def __call__(self, x: Inputs, kv: Quantized) -> Result:
        result = self._problem.empty_outputs(x.q)
        if self._problem.packed:  # No task takes an unused token.
            without_keys(result)
        self._run(x, kv, result)
        return result


def plan_int8(device: Device, problem: Problem, x: Inputs) -> Run[Result]:
    def plan(seen: Problem, x: Inputs) -> Run[Result]:
        if 0 in seen.scores_shape:
            return lambda x: without_keys(seen.empty_outputs(x.q))
        masked = x.attn_mask is not None or seen.mask_blocks is not None
        quantize = KeysQuantizer(device, Quantizing(seen.keys, seen.options, masked), x, seen)
        attend = _Int8(device, seen, x)  # The kernel takes the mask itself, and not the bias.
        return lambda x: attend(x, quantize(x))

    options = problem.options._replace(pv=problem.options.pv or device.lowering.pv)
    return with_seen_keys(problem._replace(options=options), x, plan)


def plan_prequantized(device: Device, problem: Problem, x: Inputs) -> Run[Result]:
    if 0 in problem.scores_shape:
        return lambda x: without_keys(problem.empty_outputs(x.q))
    attend = _Int8(device, problem, x, key_bias=Quantized.of(x.kv or ()).masked)
    return lambda x: attend(x, Quantized.of(x.kv or ()))
