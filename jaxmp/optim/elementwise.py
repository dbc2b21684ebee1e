"""Checks that an optimizer gives the same result on shards as it would on global arrays."""

from collections.abc import Collection, Iterator

from jax import lax
from jax.extend import core
from jax.extend.core import primitives as p

# These lists allow and do not forbid, so that a primitive that is new to JAX is refused.
_ELEMENTWISE = {
    p.abs_p, p.acos_p, p.acosh_p, p.add_p, p.add_jaxvals_p, p.and_p, p.asin_p, p.asinh_p, p.atan_p,
    p.atan2_p, p.atanh_p, p.bitcast_convert_type_p, p.cbrt_p, p.ceil_p, p.clamp_p, p.clz_p,
    p.complex_p, p.conj_p, p.convert_element_type_p, p.copy_p, p.cos_p, p.cosh_p, p.digamma_p,
    p.div_p, p.eq_p, p.erf_p, p.erf_inv_p, p.erfc_p, p.exp_p, p.exp2_p, p.expm1_p, p.floor_p,
    p.ge_p, p.gt_p, p.imag_p, p.integer_pow_p, p.is_finite_p, p.le_p, p.lgamma_p, p.log_p,
    p.log1p_p, p.log2_p, p.logistic_p, p.lt_p, p.max_p, p.min_p, p.mul_p, p.ne_p, p.neg_p,
    p.nextafter_p, p.not_p, p.or_p, p.population_count_p, p.pow_p, p.real_p, p.reduce_precision_p,
    p.rem_p, p.round_p, p.rsqrt_p, p.select_n_p, p.shift_left_p, p.shift_right_arithmetic_p,
    p.shift_right_logical_p, p.sign_p, p.sin_p, p.sinh_p, p.sqrt_p, p.square_p, p.sub_p, p.tan_p,
    p.tanh_p, p.xor_p, p.device_put_p, p.name_p, lax.optimization_barrier_p, p.stop_gradient_p,
}  # fmt: skip
_CALLS = {p.closed_call_p, p.custom_jvp_call_p, p.custom_vjp_call_p, p.jit_p, p.remat_p}
_SAFE = {*_ELEMENTWISE, *_CALLS, p.cond_p, p.while_p}
_SAFE_NAMES = {"debug_callback", "debug_print", "pvary"}  # JAX exports no objects for these.
_REGROUPING = {p.concatenate_p, p.reshape_p, lax.split_p}


def require_elementwise(jaxpr: core.Jaxpr, shard_shapes: Collection[tuple[int, ...]]) -> None:
    """Raises a ValueError if `jaxpr` reads or makes a shard-shaped array other than elementwise.

    A norm would miss the other shards, and random numbers would be the same in every shard.
    Arrays of other shapes, such as a schedule's table, may be used in any way.
    """
    watched = set(shard_shapes)
    for equation in all_equations(jaxpr):
        shapes = {getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)}
        if is_elementwise(equation) or not shapes & watched:
            continue
        name = equation.primitive.name
        if equation.primitive in _REGROUPING:  # What `optax.flatten` makes is a shard too.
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


def only_reshards(primitive: core.Primitive) -> bool:
    return primitive is p.sharding_constraint_p or primitive.name == "reshard"


def is_elementwise(equation: core.JaxprEqn) -> bool:
    primitive = equation.primitive
    if primitive is p.broadcast_in_dim_p:
        return equation.invars[0].aval.size == 1  # type: ignore[attr-defined]
    if primitive is p.scan_p:
        # A loop that only carries its arrays, as `lax.fori_loop` does, slices none of them.
        body_inputs = [x.shape for x in equation.params["jaxpr"].in_avals]
        return body_inputs == [x.aval.shape for x in equation.invars]  # type: ignore[attr-defined]
    return primitive in _SAFE or primitive.name in _SAFE_NAMES or only_reshards(primitive)


def all_equations(jaxpr: core.Jaxpr, without: str | None = None) -> Iterator[core.JaxprEqn]:
    """Yields nested equations too. It neither yields nor enters a primitive named `without`."""
    for equation in jaxpr.eqns:
        if equation.primitive.name != without:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from all_equations(inner, without)
