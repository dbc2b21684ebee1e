"""A model as a chain of parts, each differentiated on its own.

The first part makes the stream from a microbatch, the blocks change it, and the last part turns
it into the loss. Parts that are alike, as most blocks are, are traced once.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmp.engine.jaxpr.dataflow import differs_by_tensor_rank
from jaxmp.mesh import TENSOR, manual_size
from jaxmp.parallel.weight import Routed
from jaxmp.policy import is_float
from jaxmp.utils.trees import KeyPath, PyTree

type Arrays = dict[KeyPath, jax.Array]
type Pullback = Any
"""What `jax.vjp` returns: a pytree of residuals that can be called."""


class Part:
    """`function(parameters, stream, microbatch, number) -> stream`; `number` is its place.

    `sinks` has the gradient dtype of each parameter that is a Weight.
    """

    def __init__(self, function: Callable[..., PyTree], sinks: Mapping[KeyPath, jnp.dtype]) -> None:
        self._function, self._sinks = function, sinks
        self.apply = jax.jit(function)
        self.forward = jax.jit(self._forward, static_argnums=0)

    def _forward(
        self, learned: tuple[KeyPath, ...], values: Arrays, stream: PyTree, *rest: Any
    ) -> tuple[PyTree, Pullback]:
        def run(primals: Arrays, stream: PyTree) -> PyTree:
            parameters = {
                name: Routed(values[name], primal) if name in self._sinks else primal
                for name, primal in primals.items()
            }
            return self._function(values | parameters, stream, *rest)

        primals = {
            name: jnp.zeros_like(values[name], self._sinks[name])
            if name in self._sinks
            else values[name]
            for name in learned
        }
        return jax.vjp(run, primals, stream)


@dataclasses.dataclass(frozen=True)
class Call:
    """A part at one place in the chain."""

    part: Part
    paths: tuple[tuple[KeyPath, KeyPath], ...]
    """Each of the part's parameter names, with the path of the array that it stands for."""
    learned: tuple[KeyPath, ...] = ()
    """The names that get a gradient. `trace_chain` finds them."""
    makes_stream: bool = False
    """Whether it is the first of the chain, and takes no stream."""

    @property
    def learned_paths(self) -> list[KeyPath]:
        paths = dict(self.paths)
        return [paths[name] for name in self.learned]

    def values(self, params: Arrays) -> Arrays:
        return {name: params[path] for name, path in self.paths}

    def apply(self, params: Arrays, stream: PyTree, microbatch: PyTree, number: Any) -> PyTree:
        return self.part.apply(self.values(params), stream, microbatch, jnp.int32(number))

    def forward(
        self, params: Arrays, stream: PyTree, microbatch: PyTree, number: Any
    ) -> tuple[PyTree, Pullback]:
        values = self.values(params)
        return self.part.forward(self.learned, values, stream, microbatch, jnp.int32(number))

    def backward(self, pullback: Pullback, grad: PyTree) -> tuple[Arrays, PyTree]:
        """The gradients of the parameters, by path, and of the stream."""
        grads, stream_grad = _pull(pullback, grad)
        by_path: Arrays = {}
        for name, path in zip(self.learned, self.learned_paths, strict=True):
            by_path[path] = by_path[path] + grads[name] if path in by_path else grads[name]
        return by_path, stream_grad


@jax.jit
def _pull(pullback: Pullback, grad: PyTree) -> PyTree:
    return pullback(grad)


def trace_chain(
    calls: Sequence[Call],
    params: Arrays,
    trainable: Collection[KeyPath],
    split: Collection[KeyPath],
    batches: PyTree,
) -> tuple[list[Call], list[PyTree]]:
    """Finds which `trainable` parameters each call reads, and the types of what it returns.

    `split` are the parameters that the tensor axis divides.
    """
    traced: list[Call] = []
    outputs, stream = [], None
    differs: list[bool] = []
    microbatch = jax.tree.map(lambda x: x[0], batches)
    for call in calls:
        values = call.values(params)
        trace = call.part.apply.trace(values, stream, microbatch, jnp.int32(0))
        jaxpr = trace.jaxpr
        operands = [x for equation in jaxpr.eqns for x in equation.invars] + list(jaxpr.outvars)
        used = set(map(id, operands))
        inputs = zip(sorted(values), jaxpr.invars, strict=False)  # The parameters come first.
        wanted = {name for name, path in call.paths if path in trainable and is_float(params[path])}
        learned = [name for name, x in inputs if id(x) in used and name in wanted]
        traced.append(Call(call.part, call.paths, tuple(learned), makes_stream=not traced))
        outputs.append(jax.tree.map(_type, trace.out_info))
        stream = zeros(outputs[-1])
        marks = [path in split for _, path in sorted(call.paths)] + differs
        differs = differs_by_tensor_rank(jaxpr, marks + [False] * (len(jaxpr.invars) - len(marks)))
    if any(differs) and manual_size(TENSOR) > 1:
        raise ValueError(
            "The model's loss or measure differs among the tensor ranks: it uses a split layer's "
            "outputs or weights, of which each rank has only a part. Use jaxmp.nn's "
            "cross_entropy(..., split=True), gather_columns or tensor_sum."
        )
    return traced, outputs


def zeros(types: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), types)


def _type(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
