"""Describes a model by its abstract values: shapes, dtypes and shardings, with no arrays."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxmp.mesh import TENSOR
from jaxmp.nn.initializers import check_divides
from jaxmp.parallel.weight import LayerVariable, tensor_spec
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class AbstractModule:
    """Keeps a module's structure, but none of its arrays alive."""

    def __init__(self, module: nnx.Module) -> None:
        self.graph, variables = nnx.split(module)
        self.variables = jax.tree.map(jax.typeof, variables)

    def with_values(self, values: Mapping[KeyPath, Any]) -> Any:
        return nnx.merge(self.graph, trees.rebuild(self.variables, values))

    def is_like(self, other: "AbstractModule") -> bool:
        flat = jax.tree.flatten
        return self.graph == other.graph and flat(self.variables) == flat(other.variables)


def abstract_params(model: nnx.Module, mesh: Mesh, variable_type: Any = ...) -> PyTree:
    """Returns the variables of that type as ShapeDtypeStructs, sharded over the tensor axis."""
    state, ranks, leaves = nnx.state(model, variable_type), mesh.shape[TENSOR], {}
    for path, variable in trees.variables_by_path(state).items():
        dim = variable.tensor_dim if isinstance(variable, LayerVariable) and ranks > 1 else None
        if dim is not None:
            check_divides(variable.shape[dim], ranks, f"The weight {trees.name(path)}")
        sharding = NamedSharding(mesh, tensor_spec(dim))
        leaves[path] = jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding)
    return trees.rebuild(nnx.to_pure_dict(state), leaves)
