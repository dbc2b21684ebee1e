"""Applies an equation to the shards of its operands, where that needs no gather.

A slice of one layer from a stack, a cast and a transpose give the same array whether they come
before or after the gather. Done before it, they leave less to gather, and a stack that is cast
ahead of a `scan` is still sharded when it gets there.

A rule takes the equation and its operands, of which some are `Sharded`. Any others must be the same
on all devices. It returns the results, or None if the equation needs the whole arrays.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.parallel.sharded import Cut, Sharded

type Results = list[Any] | None

_ELEMENTWISE = "abs", "add", "div", "exp", "integer_pow", "mul", "neg", "sqrt", "square", "sub"


def apply_to_shards(equation: Any, operands: list[Any], uniform: list[bool]) -> Results:
    """Applies the equation's rule. `uniform` tells which operands are the same on all devices."""
    rule = _RULES.get(equation.primitive.name)
    fits = all(isinstance(x, Sharded) or same for x, same in zip(operands, uniform, strict=True))
    return rule(equation, *operands) if rule and fits else None


def indexed_dims(equation: Any) -> list[int]:
    """Returns the dimensions along which the equation picks single rows, as of a stack's layers."""
    if equation.primitive.name == "unstack":
        return [equation.params["axis"]]
    if equation.primitive.name not in ("slice", "dynamic_slice"):
        return []
    lengths = zip(equation.invars[0].aval.shape, equation.outvars[0].aval.shape, strict=True)
    return [dim for dim, (before, after) in enumerate(lengths) if after == 1 < before]


def _bind(equation: Any, *operands: Any, **changes: Any) -> Any:
    with equation.ctx.manager:
        return equation.primitive.bind(*operands, **equation.params | changes)


def _shape(equation: Any) -> tuple[int, ...]:
    return equation.outvars[0].aval.shape


def _keeps_cut_dims(equation: Any, x: Sharded) -> bool:
    lengths = zip(x.cuts, x.shape, _shape(equation), strict=True)
    return all(before == after for cut, before, after in lengths if cut.axes)


def _on_cut_dims(x: Sharded, local: Any, elsewhere: Any) -> tuple[Any, ...]:
    return tuple(a if cut.axes else b for cut, a, b in zip(x.cuts, local, elsewhere, strict=True))


def _same_shape(equation: Any, x: Sharded) -> Results:
    return [x.map(lambda shard: _bind(equation, shard))]


def _reverse(equation: Any, x: Sharded) -> Results:
    if any(x.cuts[dim].axes for dim in equation.params["dimensions"]):
        return None
    return _same_shape(equation, x)


def _reshard(equation: Any, x: Sharded) -> Results:
    """Shards an array over other axes, if those have their dimensions to themselves."""
    sharding = equation.params.get("sharding") or equation.params["dst_sharding"]
    spec = getattr(sharding, "spec", None)
    if spec is None or any(cut.axes and entry for cut, entry in zip(x.cuts, spec, strict=False)):
        return None
    return _same_shape(equation, x)


def _cast(equation: Any, x: Sharded) -> Results:
    dtype = equation.params["new_dtype"]
    if not all(jnp.issubdtype(t, jnp.floating) and t.itemsize > 1 for t in (dtype, x.dtype)):
        return None
    # A cast to a wider dtype waits until after the gather, which then sends fewer bytes.
    widens = jnp.promote_types(x.value.dtype, dtype) == dtype
    return [dataclasses.replace(x, value=x.value if widens else x.value.astype(dtype), dtype=dtype)]


def _transpose(equation: Any, x: Sharded) -> Results:
    cuts = [x.cuts[dim] for dim in equation.params["permutation"]]
    return [x.map(lambda shard: _bind(equation, shard), cuts)]


def _squeeze(equation: Any, x: Sharded) -> Results:
    dropped = equation.params["dimensions"]
    if any(x.cuts[dim].axes for dim in dropped):
        return None
    cuts = [cut for dim, cut in enumerate(x.cuts) if dim not in dropped]
    return [x.map(lambda shard: _bind(equation, shard), cuts)]


def _reshape(equation: Any, x: Sharded) -> Results:
    """Moves each cut to the new dimension that starts where its own did."""
    shape, model_spec = _shape(equation), equation.outvars[0].aval.sharding.spec
    if equation.params["dimensions"] is not None:
        return None
    starts = {math.prod(shape[:dim]): dim for dim, length in enumerate(shape) if length > 1}
    cuts, local = [Cut()] * len(shape), list(shape)
    for dim, cut in enumerate(x.cuts):
        new = starts.get(math.prod(x.shape[:dim])) if x.shape[dim] > 1 else None
        if not cut.axes:
            if new is not None:
                cuts[new] = cut
            continue
        if new is None:
            return None
        if shape[new] != x.shape[dim] and (
            shape[new] % cut.count or cut.padding or model_spec[new]
        ):
            return None
        cuts[new], local[new] = cut, (shape[new] + cut.padding) // cut.count
    return [x.map(lambda shard: _bind(equation, shard, new_sizes=tuple(local)), cuts)]


def _slice(equation: Any, x: Sharded) -> Results:
    if not _keeps_cut_dims(equation, x):
        return None
    limits = _on_cut_dims(x, x.value.shape, equation.params["limit_indices"])
    return [x.map(lambda shard: _bind(equation, shard, limit_indices=limits))]


def _dynamic_slice(equation: Any, x: Any, *starts: Any) -> Results:
    if not isinstance(x, Sharded) or not _keeps_cut_dims(equation, x):
        return None
    sizes = _on_cut_dims(x, x.value.shape, _shape(equation))
    return [x.map(lambda shard: _bind(equation, shard, *starts, slice_sizes=sizes))]


def _split(equation: Any, x: Sharded) -> Results:
    axis = equation.params["axis"]
    if x.cuts[axis].axes:
        return None
    cuts = x.cuts if equation.primitive.name == "split" else x.cuts[:axis] + x.cuts[axis + 1 :]
    pieces = zip(_bind(equation, x.value), _bind(equation, x.sink), strict=True)
    return [Sharded(value, sink, cuts, x.dtype) for value, sink in pieces]


def _stack(equation: Any, *xs: Any) -> Results:
    if not all(isinstance(x, Sharded) for x in xs):
        return None
    if len({(x.cuts, x.value.dtype, x.sink.dtype) for x in xs}) > 1:
        return None
    axis, cuts = equation.params["axis"], xs[0].cuts
    value, sink = _bind(equation, *(x.value for x in xs)), _bind(equation, *(x.sink for x in xs))
    return [Sharded(value, sink, (*cuts[:axis], Cut(), *cuts[axis:]), xs[0].dtype)]


def _elementwise(equation: Any, *operands: Any) -> Results:
    first = next(x for x in operands if isinstance(x, Sharded))

    def shard_of(x: Any) -> Any:
        if isinstance(x, Sharded):
            return x.local() if (x.cuts, x.shape) == (first.cuts, first.shape) else None
        if not jnp.ndim(x):
            return x
        is_whole = x.shape == first.shape and not any(jax.typeof(x).sharding.spec)
        return first.matching_shard(x) if is_whole else None

    if _is_padded(first) or not jnp.issubdtype(first.dtype, jnp.floating):
        return None
    shards = list(map(shard_of, operands))
    if any(x is None for x in shards):
        return None
    result = _bind(equation, *shards)
    return [Sharded(result, result.astype(first.sink.dtype), first.cuts, result.dtype)]


def _sum(equation: Any, x: Sharded) -> Results:
    """Sums a whole array, as a weight penalty does."""
    if _shape(equation) or _is_padded(x):
        return None
    return [lax.psum(_bind(equation, x.local()), x.axes)]


def _is_padded(x: Sharded) -> bool:
    return any(cut.padding for cut in x.cuts)


_RULES: dict[str, Callable[..., Results]] = {
    "convert_element_type": _cast,
    "copy": _same_shape,
    "dynamic_slice": _dynamic_slice,
    "name": _same_shape,
    "reduce_sum": _sum,
    "reshape": _reshape,
    "reshard": _reshard,
    "rev": _reverse,
    "sharding_constraint": _reshard,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "stop_gradient": _same_shape,
    "transpose": _transpose,
    "unstack": _split,
} | dict.fromkeys(_ELEMENTWISE, _elementwise)
