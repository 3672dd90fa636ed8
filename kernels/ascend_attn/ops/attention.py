"""Defining an attention op: its schema, its checks and its plans."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ascend_attn.launchers.plan import planned
from ascend_attn.ops.registry import define
from ascend_attn.problems.options import Inputs, Options

GEOMETRY = ("causal", "align", "offset", "scale", "window_left", "window_right")
_SCHEMA_TYPES = {bool: "bool", str: "str", float: "float", int: "SymInt"}


def keyword(name: str, defaults: Options = Options()) -> str:  # noqa: B008
    """An option as a schema declares it."""
    kind, default = Options.__annotations__[name], getattr(defaults, name)
    optional = next((f"{text}?" for each, text in _SCHEMA_TYPES.items() if kind == each | None), "")
    shown = f'"{default}"' if isinstance(default, str) else default
    return f"{optional or _SCHEMA_TYPES[kind]} {name}={shown}"


def define_attention(
    name: str,
    tensors: str,
    keywords: Sequence[str],
    check: Callable[[Any, Options], Any],
    plan: Callable[..., Callable[[Any], Any]],
    *,
    results: str = "(Tensor, Tensor)",
    empty: Callable[[Any, Any], Any] = lambda problem, x: problem.empty_outputs(x.q),
    record: Callable[..., Any] = Inputs,
    defaults: Options = Options(),  # noqa: B008
    autocast: int = 0,
    first: Callable[..., Callable[..., Any] | None] = lambda *arguments: None,
) -> Any:
    """Define an op whose `tensors` fill a `record` by name, and whose keywords fill `Options`.

    A keyword is an option's name, or a declaration of its own. `check` gives a problem from the two
    records. `plan` binds the kernels for that problem, and `empty` gives its results unwritten.
    `first(device, options, *tensors)` can plan a call in their place, or give `None`.
    """
    names = [tensor.split()[1].partition("=")[0] for tensor in tensors.split(", ")]
    declared = ", ".join(x if " " in x else keyword(x, defaults) for x in keywords)

    def by_name(*given: Any) -> Any:
        return record(**dict(zip(names, given, strict=False)))  # Trailing defaults are left out.

    @planned
    def real(device: Any, *given: Any, **options: Any) -> Callable[..., Any]:
        if (found := first(device, options, *given)) is not None:
            return found
        x, places = by_name(*given), by_name(*range(len(given)))
        run = plan(device, check(x, defaults._replace(**options)), x)
        make, pick = x._make, operator.itemgetter(*(-1 if n is None else n for n in places))
        return lambda *given: run(make(pick((*given, None))))

    def fake(*given: Any, **options: Any) -> Any:
        x = by_name(*given)
        return empty(check(x, defaults._replace(**options)), x)

    return define(f"{name}({tensors}, *, {declared}) -> {results}", real, fake, autocast)
