"""A model as a sequence of segments, each with its own `jax.vjp`.

The first segment turns a microbatch into hidden states, each block is one more, and the last
returns the loss. One `jax.grad` of the whole model would leave the order of the backward pass to
XLA. With a pullback per segment, a pipeline can run a backward pass long after its forward pass,
and a gradient's reduction can start as soon as its segment is done.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxmp.engine.jaxpr.dataflow import differs_by_tensor_rank, reads_named
from jaxmp.mesh import TENSOR, manual_size
from jaxmp.parallel.accumulation import Arrays
from jaxmp.parallel.weight import WithSink
from jaxmp.policy import is_float
from jaxmp.utils.trees import KeyPath, PyTree

type Pullback = Any
"""`jax.vjp` returns this: a callable pytree whose leaves are the residuals."""

_SINK = "gradient sink"


class SegmentFunction:
    """Jits `function(params, hidden, microbatch, index)`, so identical blocks are traced once.

    `index` is the segment's place in the model, and `sink_dtypes` has an entry for each Weight.
    """

    def __init__(
        self, function: Callable[..., PyTree], sink_dtypes: Mapping[KeyPath, jnp.dtype]
    ) -> None:
        self.function, self.sink_dtypes = function, dict(sink_dtypes)
        self.apply = jax.jit(function)
        self.vjp = jax.jit(self._vjp, static_argnums=0)

    def _vjp(
        self, trained: tuple[KeyPath, ...], values: Arrays, hidden: PyTree, *rest: Any
    ) -> tuple[PyTree, Pullback]:
        dtypes = {name: self.sink_dtypes[name] for name in trained if name in self.sink_dtypes}
        sinks = {
            name: checkpoint_name(jnp.zeros_like(values[name], dtype), _SINK)
            for name, dtype in dtypes.items()
        }

        def run(primals: Arrays, hidden: PyTree) -> PyTree:
            weights = {name: WithSink(values[name], primals[name]) for name in sinks}
            return self.function(values | primals | weights, hidden, *rest)

        return jax.vjp(run, {name: values[name] for name in trained} | sinks, hidden)


@dataclasses.dataclass(frozen=True)
class Segment:
    """Binds a function to the parameters of one place in the model.

    Attributes:
        names: pairs each of the function's parameter names with the path of its stored array.
        trained: lists the names that get a gradient. `trace_segments` finds them.
        read_paths: lists the stored arrays that the function reads, and is found there too.
        is_first: is true for the segment that takes no hidden states.
    """

    function: SegmentFunction
    names: tuple[tuple[KeyPath, KeyPath], ...]
    trained: tuple[KeyPath, ...] = ()
    read_paths: tuple[KeyPath, ...] = ()
    is_first: bool = False

    @property
    def trained_paths(self) -> list[KeyPath]:
        paths = dict(self.names)
        return [paths[name] for name in self.trained]

    def values(self, params: Arrays) -> Arrays:
        return {name: params[path] for name, path in self.names}

    @jax.named_scope("forward")
    def apply(self, params: Arrays, hidden: PyTree, microbatch: PyTree, index: Any) -> PyTree:
        return self.function.apply(self.values(params), hidden, microbatch, jnp.int32(index))

    @jax.named_scope("forward")
    def forward(
        self, params: Arrays, hidden: PyTree, microbatch: PyTree, index: Any
    ) -> tuple[PyTree, Pullback]:
        values = self.values(params)
        return self.function.vjp(self.trained, values, hidden, microbatch, jnp.int32(index))

    @jax.named_scope("backward")
    def backward(self, pullback: Pullback, output_grad: PyTree) -> tuple[Arrays, PyTree]:
        """Returns the gradients of the parameters, by stored path, and of the hidden states."""
        by_name, hidden_grad = _pull_back(pullback, output_grad)
        grads: Arrays = {}
        for name, path in zip(self.trained, self.trained_paths, strict=True):
            grads[path] = grads[path] + by_name[name] if path in grads else by_name[name]
        return grads, hidden_grad


@jax.jit
def _pull_back(pullback: Pullback, grad: PyTree) -> PyTree:
    return pullback(grad)


def trace_segments(
    segments: Sequence[Segment],
    params: Arrays,
    trainable: Collection[KeyPath],
    tensor_sharded: Collection[KeyPath],
    microbatch: PyTree,
) -> tuple[list[Segment], list[PyTree]]:
    """Returns the segments with the `trainable` parameters they read, and their abstract outputs.

    It raises if the last output depends on a tensor shard that no collective has combined.
    """
    traced: list[Segment] = []
    outputs, hidden = [], None
    differs: list[bool] = []
    for segment in segments:
        values = segment.values(params)
        trace = segment.function.apply.trace(values, hidden, microbatch, jnp.int32(0))
        jaxpr, names = trace.jaxpr, sorted(segment.names)  # These are the jaxpr's first inputs.
        used = {id(x) for equation in jaxpr.eqns for x in equation.invars}
        used.update(map(id, jaxpr.outvars))
        read = {name: p for (name, p), x in zip(names, jaxpr.invars, strict=False) if id(x) in used}
        trained = tuple(
            name
            for name, p in read.items()
            if p in trainable and is_float(params[p]) and params[p].size
        )
        read_paths = tuple(dict.fromkeys(read.values()))
        traced.append(Segment(segment.function, segment.names, trained, read_paths, not traced))
        outputs.append(trace.out_info)
        hidden = zeros(trace.out_info)
        marks = [path in tensor_sharded for _, path in names] + differs
        differs = differs_by_tensor_rank(jaxpr, marks + [False] * (len(jaxpr.invars) - len(marks)))
    if any(differs) and manual_size(TENSOR) > 1:
        raise ValueError(
            "The model's loss or measure differs among the tensor ranks: it uses a split layer's "
            "outputs or weights, of which each rank has only a shard. Use jaxmp.nn's "
            "cross_entropy(..., split=True), gather_columns or tensor_sum."
        )
    return traced, outputs


def check_sinks_unread(
    segments: Sequence[Segment], params: Arrays, outputs: Sequence[PyTree], microbatch: PyTree
) -> None:
    """Raises if a segment computes with a Weight's pytree leaves, which carry no true gradient."""
    inputs = {
        segment.function: (segment, x)
        for segment, x in zip(segments, [None, *outputs], strict=False)
    }
    for segment, hidden in inputs.values():
        arguments = segment.trained, segment.values(params), zeros(hidden), microbatch, jnp.int32(0)
        trace = segment.function.vjp.trace(*arguments)
        if any(reads_named(trace.jaxpr, _SINK)[: len(jax.tree.leaves(trace.out_info[0]))]):
            raise TypeError(
                "The model computes with the pytree leaves of a jaxmp.nn weight, as in "
                "jax.tree.leaves(nnx.state(model)), which would get no gradient in the step. Take "
                "the variables from nnx.to_flat_state(state), and read each as weight[...]."
            )


def zeros(abstract: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract)
