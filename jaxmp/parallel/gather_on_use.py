"""Runs a function of whole weights on their shards, and gathers each weight where it is used.

This is ZeRO-3 (Rajbhandari et al., 2020) for a function that knows nothing of it. PyTorch's FSDP
hooks into modules. Here the function is traced to a jaxpr, and each equation that takes a weight is
handled in the first of these ways that fits:

1. A `jit`, a `jax.checkpoint` or a `scan` is entered. So a scanned stack of layers stays sharded,
   and each iteration gets one layer's shard.
2. A slice, a cast or the like is applied to the shard (`shard_rules.py`).
3. Anything else that makes a weight of weights is *deferred*, and repeated wherever that is used.
4. The rest are *uses*, such as a matmul. The weight is gathered for that equation alone, and again
   for its backward pass, which reduce-scatters the gradient at once.

A `cond` or a `while_loop` is one use. Devices may take different paths through it, and a
collective inside would then hang.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxmp.optim.layout import LARGE
from jaxmp.parallel import lazy, shard_rules
from jaxmp.parallel.lazy import Deferred, gather_all, is_lazy
from jaxmp.parallel.sharded import Cut, Sharded
from jaxmp.parallel.uniformity import uniform_in_loop, uniformity

_MAX_DEFERRED = 16
"""A weight that takes more equations than this to compute is kept instead of being recomputed."""
_MAX_VECTOR = 2**16
"""Up to this size, a gathered bias or scale is kept for the backward pass."""
_SLICES = "slice", "dynamic_slice", "split", "unstack"


class GatheredWeightsWarning(UserWarning):
    """Says that sharded weights are gathered all at once."""


def gather_on_use[T](function: Callable[..., T]) -> Callable[..., T]:
    """Returns `function` for arguments that hold a `Sharded` in place of any of their arrays.

    Call it inside a `shard_map` with `check_vma=False`. It is differentiable in reverse mode, and
    a `Sharded`'s sink gets this device's shard of the gradient, summed over the axes that shard it.
    """

    def on_shards(*args: Any) -> T:
        leaves, structure = jax.tree.flatten(args, is_lazy)
        weights = [x for x in leaves if is_lazy(x)]
        if not weights:
            return function(*args)

        def on_whole(*whole: jax.Array) -> T:
            remaining = iter(whole)
            return function(
                *jax.tree.unflatten(
                    structure, [next(remaining) if is_lazy(x) else x for x in leaves]
                )
            )

        types = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.typeof(x.value).sharding)
            for x in weights
        ]
        traced, outputs = jax.make_jaxpr(on_whole, return_shape=True)(*types)
        # NNX's transformations return all of a module's weights, which mostly go unused.
        jaxpr, _ = partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)
        results = _Scope(sum(x.size for x in weights)).run(jaxpr, weights, [False] * len(weights))
        return jax.tree.unflatten(jax.tree.structure(outputs), gather_all(results))

    return on_shards


@dataclasses.dataclass
class _Scope:
    """Interprets the equations of one loop body or checkpointed block, or of the whole function."""

    total_size: int
    keeps_weights: bool = False
    """A recomputed block keeps what it gathers for its own backward pass, which comes next."""
    ready: jax.Array | None = None
    """This is computed when the latest use can start, which the next gather may then overlap."""

    def run(self, jaxpr: core.Jaxpr, inputs: Sequence[Any], uniform: Sequence[bool]) -> list[Any]:
        """Evaluates `jaxpr`. `uniform` tells which inputs are the same on all devices."""
        variables: list[Any] = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*jaxpr.consts, *inputs], strict=True))
        is_uniform = uniformity(jaxpr, uniform)

        def read(x: Any) -> Any:
            return x.val if isinstance(x, core.Literal) else values[x]

        for equation in jaxpr.eqns:
            for dim in shard_rules.indexed_dims(equation):
                if isinstance(stack := read(equation.invars[0]), Sharded):
                    values[equation.invars[0]] = stack.whole_along(dim) or stack
            operands, same = (
                list(map(read, equation.invars)),
                list(map(is_uniform, equation.invars)),
            )
            results = self._apply(jaxpr, equation, operands, same)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(
        self, jaxpr: core.Jaxpr, equation: Any, operands: list[Any], uniform: list[bool]
    ) -> list[Any]:
        program, name = _alone(jaxpr, equation), equation.primitive.name
        if not any(map(is_lazy, operands)):
            return jax.core.eval_jaxpr(program, (), *operands)
        calls: dict[str, Any] = {"jit": self._jit, "remat2": self._checkpoint, "scan": self._scan}
        if name in calls:
            with jax.named_scope(str(equation.source_info.name_stack) or name):
                return calls[name](operands, uniform, **equation.params)
        if results := shard_rules.apply_to_shards(equation, operands, uniform):
            return results
        if _makes_a_weight(equation, operands):
            return [Deferred(operands, program, i) for i in range(len(equation.outvars))]
        self._warn_if_most(operands, name)
        return self._use(program, operands)

    def _jit(self, operands: list[Any], uniform: list[bool], *, jaxpr: Any, **_: Any) -> list[Any]:
        return self.run(jaxpr, operands, uniform)

    def _checkpoint(
        self, operands: list[Any], uniform: list[bool], *, jaxpr: Any, policy: Any, **options: Any
    ) -> list[Any]:
        scope = _Scope(self.total_size, 2 * lazy.gathered_size(operands) < self.total_size)
        if policy is not None:
            policy = lazy.without_weights(policy, operands)
        block = jax.checkpoint(
            lambda: scope.run(jaxpr, operands, uniform),
            policy=policy,
            prevent_cse=options["prevent_cse"] is not False,
        )
        return block()

    def _scan(
        self, operands: list[Any], uniform: list[bool], *, jaxpr: Any, ft_in: Any, **options: Any
    ) -> list[Any]:
        constants, carry, stacks = map(list, ft_in.update(operands).unpack())
        stacks = [(x.whole_along(0) or x) if isinstance(x, Sharded) else x for x in stacks]
        sliced = [isinstance(x, Sharded) and not x.cuts[0].axes for x in stacks]
        whole = [x for x, is_sliced in zip(stacks, sliced, strict=True) if not is_sliced]
        self._warn_if_most([*carry, *whole], "scan")
        stacks = [
            dataclasses.replace(x, cuts=x.cuts[1:]) if is_sliced else gather_all([x])[0]
            for x, is_sliced in zip(stacks, sliced, strict=True)
        ]
        uniform = uniform_in_loop(jaxpr, uniform, len(constants), len(carry))

        def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = _Scope(self.total_size).run(jaxpr, [*constants, *carry, *rows], uniform)
            rows = [
                x if isinstance(x, Sharded) else gather_all([x])[0] for x in results[len(carry) :]
            ]
            return gather_all(results[: len(carry)]), rows

        loop = {name: options[name] for name in ("length", "reverse", "unroll")}
        carry, stacks = lax.scan(body, gather_all(carry), stacks, **loop)
        return carry + [
            dataclasses.replace(x, cuts=(Cut(), *x.cuts)) if isinstance(x, Sharded) else x
            for x in stacks
        ]

    def _use(self, program: core.Jaxpr, operands: list[Any]) -> list[Any]:
        if all(_is_vector(x.shape) for x in operands if is_lazy(x)):
            return jax.core.eval_jaxpr(program, (), *gather_all(operands))
        # Left to itself, XLA gathers every weight at the start and reduces every gradient at the
        # end. So a gather waits for the use before it, and the backward pass for the reduction.
        ready = self.ready
        if arrays := [x for x in operands if isinstance(x, jax.core.Tracer)]:
            self.ready = lazy.true_after(max(arrays, key=lambda x: x.size))
            ready = self.ready if ready is None else ready
            operands = lazy.gradients_together(operands)

        def apply() -> list[Any]:
            return jax.core.eval_jaxpr(program, (), *gather_all(operands, ready))

        if self.keeps_weights or _has_side_effects(program):
            return apply()
        # The checkpoint's barrier holds the second gather back until the backward pass gets here.
        policy = lazy.without_weights(jax.checkpoint_policies.everything_saveable, operands)
        return jax.checkpoint(apply, policy=policy)()

    def _warn_if_most(self, operands: list[Any], name: str) -> None:
        size = lazy.gathered_size(operands)
        matrix = max((math.prod(x.shape[-2:]) for x in lazy.sources(operands)), default=0)
        if size >= max(LARGE, self.total_size / 2, 4 * matrix):
            warnings.warn(
                f"One `{name}` needs {size / self.total_size:.0%} of the sharded weights whole, so "
                "they are gathered all at once. To gather a layer at a time, scan over the stacked "
                "weights as they are, and apply the operation to one layer inside the loop.",
                GatheredWeightsWarning,
                stacklevel=2,
            )


def _is_vector(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) == max(shape, default=1) <= _MAX_VECTOR


def _makes_a_weight(equation: Any, operands: list[Any]) -> bool:
    """Returns whether the equation only turns weights into others that are no cheaper to keep."""
    if equation.effects or len(lazy.stages(operands)) > _MAX_DEFERRED:
        return False
    if any(x.aval.shape for x, y in zip(equation.invars, operands, strict=True) if not is_lazy(y)):
        return False
    largest = max(math.prod(x.aval.shape) for x in equation.invars)
    shrinks = any(math.prod(x.aval.shape) < largest for x in equation.outvars)
    return equation.primitive.name in _SLICES or not shrinks


def _has_side_effects(program: core.Jaxpr) -> bool:
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in program.effects)


def _alone(jaxpr: core.Jaxpr, equation: Any) -> core.Jaxpr:
    """Returns a jaxpr of this one equation, with an input for each of its operands."""
    inputs = [core.Var(x.aval) for x in equation.invars]
    outputs = [core.Var(x.aval) for x in equation.outvars]
    equations = [equation.replace(invars=inputs, outvars=outputs)]
    debug_info = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, outputs, equations, equation.effects, debug_info)
