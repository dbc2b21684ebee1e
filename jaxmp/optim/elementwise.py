"""Checks that an optimizer gives the same result on shards as it would on whole arrays."""

from collections.abc import Collection, Iterator

from jax.extend import core

# Only what is known to be safe is listed, so that an operation that is new to JAX is refused.
_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne
    neg nextafter not or population_count pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor
"""
_KEEPING_VALUES = """
    debug_callback debug_print device_put name optimization_barrier pvary reshard
    sharding_constraint stop_gradient
"""
_CALLS = "closed_call cond custom_jvp_call custom_vjp_call jit remat2 while"
_REGROUPING = ("concatenate", "reshape", "split")
_SAFE = frozenset(f"{_ELEMENTWISE} {_KEEPING_VALUES} {_CALLS}".split())


def require_elementwise(jaxpr: core.Jaxpr, shard_shapes: Collection[tuple[int, ...]]) -> None:
    """Refuses a program that reads or makes an array of a shard's shape other than by element.

    A norm would miss the other shards, and random numbers would be the same in every shard.
    Arrays of other shapes, such as a schedule's table, may be used in any way.
    """
    watched = set(shard_shapes)
    for equation in _equations(jaxpr):
        shapes = {getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)}
        if _is_safe(equation) or not shapes & watched:
            continue
        name = equation.primitive.name
        if name in _REGROUPING:  # `optax.flatten` does this, and then the flat array is a shard.
            watched |= shapes - {()}
            continue
        if name.startswith("random_"):
            cause, fix = "would draw the same random numbers for each", ""
        else:
            cause = "combines elements or depends on their positions"
            fix = " To clip by the global norm, use with_master_weights(clip_norm=...)."
        raise ValueError(
            f"Inside a shard_map the inner optimizer sees only shards, but it {cause} ({name}), "
            f"which would give a wrong result. Call it outside the shard_map.{fix}"
        )


def _is_safe(equation: core.JaxprEqn) -> bool:
    name, params = equation.primitive.name, equation.params
    if name == "broadcast_in_dim":
        return equation.invars[0].aval.size == 1  # type: ignore[attr-defined]
    if name == "scan":
        # A loop that only carries its arrays, as `lax.fori_loop` does, slices none of them.
        body_inputs = [x.shape for x in params["jaxpr"].in_avals]
        return body_inputs == [x.aval.shape for x in equation.invars]  # type: ignore[attr-defined]
    return name in _SAFE


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)
