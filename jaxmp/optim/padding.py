"""Finds out whether an optimizer can be given parameters that end in rows of zeros.

ZeRO pads a matrix that the data ranks do not divide. What an elementwise operation makes of the
padding is dropped, and the padding's gradient is zero, so it adds nothing to a gradient's norm. But
it would change any other sum, a mean, a factored moment, a matmul or random numbers. So the update
is traced with and without the padding. It must hold only elementwise operations, and sums of arrays
whose padding is surely zero, with the same constants in both traces.
"""

import enum
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.extend.core import primitives as p
from jax.sharding import PartitionSpec as P

from jaxmp.optim import chains
from jaxmp.optim.elementwise import all_equations, is_elementwise, only_reshards
from jaxmp.optim.layout import ReplicatedStateWarning
from jaxmp.policy import is_float
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import is_scaled, values_of

type Shape = tuple[int, ...]

_OURS = "shard_map"
"""Only jaxmp's own optimizers open one, and they can take padding."""
_KEEP_ZERO = {
    p.abs_p, p.add_p, p.conj_p, p.convert_element_type_p, p.mul_p, p.neg_p, p.real_p, p.sqrt_p,
    p.square_p, p.sub_p,
}  # fmt: skip


class _Padding(enum.IntEnum):
    """Says what is known of an array's padding. A higher value says less."""

    ZERO = enum.auto()
    STORED = enum.auto()  # It is that of a parameter or of the state, as the update got it.
    COMPUTED = enum.auto()


class _PaddingIsSummedError(Exception):
    pass


def ignores_padding(tx: optax.GradientTransformation, params: PyTree, padded: PyTree) -> bool:
    """Returns whether `tx` updates the abstract `padded` parameters as it does `params`."""
    try:
        (plain_update, plain_state), (update, state) = _trace(tx, params), _trace(tx, padded)
    except Exception:
        # It may hold an array of a parameter's shape. The step's own trace reports any other fault.
        return False
    grown = _grown(params, padded)
    shapes = {x.shape for x in grown.values()}
    gradients = [_Padding.ZERO] * len(jax.tree.leaves(padded))
    try:
        _follow(
            update, gradients + [_Padding.STORED] * (len(update.invars) - len(gradients)), shapes
        )
    except _PaddingIsSummedError:
        return False
    return (
        all(_is_unaffected(equation, shapes) for equation in all_equations(update, _OURS))
        and list(_constants(update)) == list(_constants(plain_update))
        and _grown(plain_state, state).keys() == find_mirrors(state, grown).keys()
    )


def find_mirrors(state: PyTree, params: dict[KeyPath, Any]) -> dict[KeyPath, KeyPath]:
    """Maps each array of `state` to the one of `params` whose path and shape it has, if any."""
    mirrors: dict[KeyPath, KeyPath] = {}
    for path, x in trees.by_path(state, is_scaled).items():
        endings = (path[n:] for n in range(len(path) + 1))
        for ending in filter(params.__contains__, endings):
            if values_of(x).shape == params[ending].shape:
                mirrors.setdefault(path, ending)
    return mirrors


def _grown(before: PyTree, after: PyTree) -> dict[KeyPath, Any]:
    shapes = {path: values_of(x).shape for path, x in trees.by_path(before, is_scaled).items()}
    leaves = trees.by_path(after, is_scaled).items()
    return {path: x for path, x in leaves if values_of(x).shape != shapes.get(path)}


def _trace(tx: optax.GradientTransformation, params: PyTree) -> tuple[core.Jaxpr, PyTree]:
    """Returns the update's jaxpr and the state, for fp32 parameters that are replicated."""

    def update(grads: PyTree, state: PyTree, params: PyTree) -> Any:
        with chains.caller(chains.CallContext(is_train_step=True)):
            chain = optax.with_extra_args_support(tx)
            return chain.update(grads, state, params, value=jnp.float32(0))

    def replicated(x: Any) -> Any:
        dtype = jnp.float32 if is_float(x) else x.dtype
        return x.update(dtype=dtype, sharding=x.sharding.update(spec=P()))

    with warnings.catch_warnings(action="ignore", category=ReplicatedStateWarning):
        params = jax.tree.map(replicated, params)
        state = jax.eval_shape(tx.init, params)
        return jax.jit(update).trace(params, state, params).jaxpr, state


def _follow(jaxpr: Any, inputs: Sequence[_Padding], shapes: set[Shape]) -> list[_Padding]:
    """Returns what is known of the outputs. Raises at a sum that may take in nonzero padding."""
    known = {id(x): padding for x, padding in zip(jaxpr.invars, inputs, strict=True)}
    for equation in jaxpr.eqns:
        operands = [known.get(id(x), _Padding.COMPUTED) for x in equation.invars]
        pairs = zip(equation.invars, operands, strict=True)
        worst = max((padding for x, padding in pairs if x.aval.shape in shapes), default=0)
        bodies, primitive = list(core.jaxprs_in_params(equation.params)), equation.primitive
        results = [_Padding.COMPUTED] * len(equation.outvars)
        if primitive is p.reduce_sum_p and worst > _Padding.ZERO:
            raise _PaddingIsSummedError
        if primitive in (p.jit_p, p.cond_p):
            arguments = operands[1:] if primitive is p.cond_p else operands  # Without the index.
            branches = [_follow(x, arguments, shapes) for x in bodies]
            results = [max(choices) for choices in zip(*branches, strict=True)]
        elif any(x.primitive is p.reduce_sum_p for body in bodies for x in all_equations(body)):
            # Of what a jaxmp optimizer is given, its `shard_map` sums only the gradients.
            if worst > (_Padding.STORED if primitive.name == _OURS else 0):
                raise _PaddingIsSummedError
        elif only_reshards(primitive):
            results = operands
        elif _stays_zero(equation, operands):
            results = [_Padding.ZERO]
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return [known.get(id(x), _Padding.COMPUTED) for x in jaxpr.outvars]


def _stays_zero(equation: Any, operands: list[_Padding]) -> bool:
    primitive, is_scalar = equation.primitive, [x.aval.size == 1 for x in equation.invars]
    if primitive is p.broadcast_in_dim_p:
        return isinstance(x := equation.invars[0], core.Literal) and not np.any(x.val)
    if primitive is p.select_n_p:
        operands = operands[1:]
    elif primitive in (p.mul_p, p.div_p) and is_scalar == [False, True]:
        operands = operands[:1]
    elif primitive is p.mul_p and is_scalar == [True, False]:
        operands = operands[1:]
    elif primitive not in _KEEP_ZERO and not (
        primitive is p.integer_pow_p and equation.params["y"] > 0
    ):
        return False
    return set(operands) == {_Padding.ZERO}


def _is_unaffected(equation: Any, shapes: set[Shape]) -> bool:
    touched = {getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)}
    is_sum = equation.primitive is p.reduce_sum_p and equation.outvars[0].aval.size == 1
    return is_sum or is_elementwise(equation) or not touched & shapes


def _constants(jaxpr: core.Jaxpr) -> Iterator[bytes]:
    for equation in all_equations(jaxpr, _OURS):
        literals = (x for x in equation.invars if isinstance(x, core.Literal))
        yield from (np.asarray(x.val).tobytes() for x in literals)
