"""The types that a model's variables have on a mesh."""

from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from jaxmp.mesh import TENSOR
from jaxmp.nn.initializers import check_divides
from jaxmp.parallel.weight import LayerVariable, tensor_spec
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree


def abstract_params(model: nnx.Module, mesh: Mesh, kind: Any = ...) -> PyTree:
    """The shapes and dtypes of the variables of a `kind`, sharded over the tensor axis."""
    state, ranks, types = nnx.state(model, kind), mesh.shape[TENSOR], {}
    for path, variable in trees.variables_by_path(state).items():
        dim = variable.tensor_dim if isinstance(variable, LayerVariable) and ranks > 1 else None
        if dim is not None:
            check_divides(variable.shape[dim], ranks, f"The weight {trees.name(path)}")
        sharding = NamedSharding(mesh, tensor_spec(dim))
        types[path] = jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding)
    return trees.rebuild(nnx.to_pure_dict(state), types)
