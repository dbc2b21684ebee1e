"""Creates or loads a model's parameters a few at a time, so that no device ever holds them all."""

import functools
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jaxmp.engine import tables, user_errors
from jaxmp.engine.abstract_params import variables_of
from jaxmp.engine.functional import FunctionalModel
from jaxmp.engine.jaxpr.slicing import ProgramSlicer
from jaxmp.optim.state import find_states, map_states
from jaxmp.parallel.host_weights import Weights, shard_weight
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import split

type ModelSource = nnx.Module | Callable[[], nnx.Module]
type Loader = Callable[[Sequence[KeyPath]], list[Any]]
"""A loader returns the initial values of the parameters at some paths."""


def as_module(source: ModelSource) -> nnx.Module:
    """Returns a model as it is, and traces a function abstractly, which creates no arrays."""
    if isinstance(source, nnx.Module):
        return tables.abstract_as_state(source)
    if isinstance(source, linen.Module):
        raise _not_a_model(f"the Linen module {type(source).__name__}")
    if not callable(source):
        raise _not_a_model(f"a {type(source).__name__}")
    try:
        inspect.signature(source).bind()
    except TypeError as error:
        raise _not_a_model(f"a function that takes arguments ({error})") from None
    # nnx.eval_shape would forget which constants are weakly typed.
    graph, state = jax.eval_shape(lambda: nnx.split(_traced(source)))
    tables.check_none_escaped(model := nnx.merge(graph, state))
    return tables.abstract_as_state(model)


def _traced(make: Callable[[], nnx.Module]) -> nnx.Module:
    with user_errors.explained(), tables.traced_as_state():
        model = make()
    if not isinstance(model, nnx.Module):
        raise _not_a_model(f"a function that returns a {type(model).__name__}")
    return model


def _not_a_model(given: str) -> TypeError:
    return TypeError(
        f"The step needs an nnx.Module or a function of no arguments that makes one, not {given}. "
        "A Linen module, or a function loss(params, batch), goes to make_train_step together with "
        "its parameters: params=module.init(key, batch)."
    )


def model_loader(source: ModelSource) -> Loader:
    """Reads a model's values, or runs only as much of its function as the given paths need."""
    if isinstance(source, nnx.Module):
        values = trees.by_path(variables_of(source))
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in values.values()):
            raise ValueError(
                "The model is abstract, so it has no values to start from. Give a real one, or "
                "make the step from a function that builds it."
            )
        if isinstance(source, FunctionalModel):  # A step would donate what its caller still holds.
            return lambda paths: [_copy(values[path]) for path in paths]
        return lambda paths: [values[path] for path in paths]

    trace = jax.make_jaxpr(lambda: trees.by_path(variables_of(_traced(source))), return_shape=True)
    program, outputs = trace()
    slicer, indices = ProgramSlicer(program), {path: i for i, path in enumerate(sorted(outputs))}
    return lambda paths: slicer.run([indices[path] for path in paths])


def _copy(x: Any) -> Any:
    with jax.set_mesh(None):
        return jnp.copy(x) if isinstance(x, jax.Array) else x


def pretrained_loader(
    weights: Weights, abstract: Mapping[KeyPath, Any], optimizer: PyTree, source: ModelSource
) -> Loader:
    """Reads `weights`, and takes what they lack, such as an adapter, from `source`.

    A parameter for which the abstract `optimizer` state has a remainder rounds as `split` does.
    """
    source_loader = functools.cache(lambda: model_loader(source))
    remainders = {p for state in find_states(optimizer) for p in trees.by_path(state.remainder)}

    def read(path: KeyPath) -> jax.Array:
        if path in remainders:
            return split(shard_weight(weights, path, abstract[path].update(dtype=np.float32))).high
        return shard_weight(weights, path, abstract[path])

    return overriding(lambda paths: source_loader()(paths), weights, read)


def overriding(load: Loader, overridden: Container[KeyPath], read: Callable[[Any], Any]) -> Loader:
    """Takes the `overridden` paths from `read`, and calls `load` only if there are others."""

    def load_both(paths: Sequence[KeyPath]) -> list[Any]:
        others = [path for path in paths if path not in overridden]
        loaded = dict(zip(others, load(others) if others else (), strict=True))
        return [read(path) if path in overridden else loaded[path] for path in paths]

    return load_both


def with_masters(optimizer: PyTree, weights: Weights) -> PyTree:
    """Fills an unstacked optimizer state's master weights and remainders from fp32 `weights`."""

    def fill(tree: PyTree, convert: Any = None) -> PyTree:
        leaves = trees.by_path(tree)
        new = {p: shard_weight(weights, p, x, convert) for p, x in leaves.items() if p in weights}
        return trees.rebuild(tree, leaves | new)

    def fill_state(node: Any) -> Any:
        low_bits = fill(node.remainder, lambda x: x.view(np.int32).astype(np.int16))
        return node._replace(remainder=low_bits, master=fill(node.master))

    with jax.set_mesh(None):
        return map_states(fill_state, optimizer)
