"""Describes a model by its abstract values: shapes, dtypes and shardings, with no arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxmp.engine.functional import FunctionalModel
from jaxmp.mesh import TENSOR
from jaxmp.nn.initializers import check_divides
from jaxmp.parallel.weight import LayerVariable, tensor_spec
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class AbstractModule:
    """Keeps a module's structure, but none of its arrays alive.

    `variables` has all its arrays but those of its random streams, which the step does not store.
    """

    def __init__(self, module: nnx.Module) -> None:
        self.variables = jax.tree.map(jax.typeof, variables_of(module))
        self._function = module.function if isinstance(module, FunctionalModel) else None
        self._graph = nnx.graphdef(module)
        self._streams = jax.tree.map(jax.typeof, nnx.state(module, nnx.RngState))

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    def with_values(self, values: Mapping[KeyPath, Any]) -> Any:
        """Returns the module with these arrays. Its streams are abstract until it is reseeded."""
        variables = trees.rebuild(self.variables, values)
        if self._function is not None:
            return FunctionalModel(self._function, variables)
        return nnx.merge(self._graph, variables, self._streams, copy=True)

    def is_like(self, other: "AbstractModule") -> bool:
        ours, theirs = (jax.tree.flatten((x.variables, x._streams)) for x in (self, other))
        return self._graph == other._graph and ours == theirs


def variables_of(module: nnx.Module, keep: Callable[[Any], bool] = lambda _: True) -> PyTree:
    """Returns the variables and bare arrays that `keep` accepts, without any random streams."""
    if isinstance(module, FunctionalModel):
        return module.select(keep)
    return nnx.state(module, lambda _, x: not isinstance(x, nnx.RngState) and keep(x))


def is_trained(x: Any) -> bool:
    return isinstance(x, nnx.Param)


def abstract_params(
    model: nnx.Module, mesh: Mesh, keep: Callable[[Any], bool] = lambda _: True
) -> PyTree:
    """Returns the arrays that `keep` accepts as ShapeDtypeStructs, sharded over the tensor axis."""
    state, ranks, leaves = variables_of(model, keep), mesh.shape[TENSOR], {}
    variables = trees.variables_by_path(state)
    for path, x in trees.by_path(state).items():
        x, dim = jax.typeof(x), None
        if is_layer_variable(variables.get(path)) and ranks > 1:
            dim = variables[path].tensor_dim
        if dim is not None:
            check_divides(x.shape[dim], ranks, f"The weight {trees.name(path)}")
        sharding = NamedSharding(mesh, tensor_spec(dim))
        leaves[path] = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if not isinstance(model, FunctionalModel):
        return trees.rebuild(nnx.to_pure_dict(state), leaves)
    # In an optimizer's state, None stands for a parameter that needs no remainder, not for a gap.
    tree, gap = trees.rebuild(trees.bare(state), leaves), optax.MaskedNode()
    return jax.tree.map(lambda x: gap if x is None else x, tree, is_leaf=lambda x: x is None)


def is_layer_variable(x: Any) -> bool:
    """Returns whether `x` is a weight of `jaxmp.nn`. That of a frozen Flax layer is not."""
    return isinstance(x, LayerVariable) and x.has_metadata("tensor_dim")
