"""Creates a model's parameters a few at a time, so that no device ever holds them all."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmp.engine.jaxpr.slicing import PartialProgram
from jaxmp.optim.state import find_states, is_state
from jaxmp.parallel.host_weights import Weights, shard_weight
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import split

type ModelSource = nnx.Module | Callable[[], nnx.Module]
type Maker = Callable[[Sequence[KeyPath]], list[Any]]


def outline(source: ModelSource) -> nnx.Module:
    """The model, without running a function that makes it."""
    return source if isinstance(source, nnx.Module) else nnx.eval_shape(source)


def parameter_maker(source: ModelSource) -> Maker:
    """Gives the parameters at some paths. Of a function it runs only the operations for those."""
    if isinstance(source, nnx.Module):
        held = trees.by_path(nnx.state(source))
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in held.values()):
            raise ValueError(
                "The model is abstract, so it has no values to start from. Give a real one, or "
                "make the step from a function that builds it."
            )
        return lambda paths: [held[path] for path in paths]

    program, types = jax.make_jaxpr(lambda: trees.by_path(nnx.state(source())), return_shape=True)()
    parts, numbers = PartialProgram(program), {path: n for n, path in enumerate(sorted(types))}
    return lambda paths: parts.outputs([numbers[path] for path in paths])


def pretrained_maker(
    weights: Weights, types: Mapping[KeyPath, Any], optimizer: PyTree, source: ModelSource
) -> Maker:
    """`optimizer` holds types too. A parameter with a remainder rounds as `split` does.

    What is not among `weights`, such as an adapter, comes from `source`.
    """
    make_new = functools.cache(lambda: parameter_maker(source))
    halved = {path for state in find_states(optimizer) for path in trees.by_path(state.remainder)}

    def read(path: KeyPath) -> jax.Array:
        if path in halved:
            return split(shard_weight(weights, path, types[path].update(dtype=np.float32))).high
        return shard_weight(weights, path, types[path])

    return overriding(lambda paths: make_new()(paths), weights, read)


def overriding(make: Maker, own: Container[KeyPath], make_own: Callable[[KeyPath], Any]) -> Maker:
    """Takes the paths in `own` from `make_own`, and asks `make` only if there are others."""

    def both(paths: Sequence[KeyPath]) -> list[Any]:
        others = [path for path in paths if path not in own]
        made = dict(zip(others, make(others) if others else (), strict=True))
        return [make_own(path) if path in own else made[path] for path in paths]

    return both


def with_masters(optimizer: PyTree, weights: Weights) -> PyTree:
    """Gives the jaxmp optimizers in an unstacked state the bits that the parameters lack."""

    def filled(tree: PyTree, convert: Any = None) -> PyTree:
        leaves = trees.by_path(tree)
        types = {
            p: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
            for p, x in leaves.items()
            if p in weights
        }
        return trees.rebuild(
            tree, leaves | {p: shard_weight(weights, p, x, convert) for p, x in types.items()}
        )

    def rewrite(node: Any) -> Any:
        if not is_state(node):
            return node
        low = filled(node.remainder, lambda x: x.view(np.int32).astype(np.int16))
        return node._replace(remainder=low, master=filled(node.master))

    with jax.set_mesh(None):
        return jax.tree.map(rewrite, optimizer, is_leaf=is_state)
