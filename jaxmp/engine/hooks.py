"""The optional hooks through which the engine learns about a model that it does not know.

A module may define `check_mesh(mesh)`, and a model may list its fine-tuning `methods`. Two more
hooks are in lower packages: `nn.derived.DerivingModule` and `host_weights.PretrainedWeights`.
"""

from typing import Any

from flax import nnx
from jax.sharding import Mesh


def check_mesh(model: nnx.Module, mesh: Mesh) -> None:
    """Lets each module that has a `check_mesh` method refuse the mesh."""
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Module) and hasattr(node, "check_mesh"):
            node.check_mesh(mesh)


def describe_methods(model: nnx.Module) -> list[dict[str, Any]]:
    """Returns the settings of the model's fine-tuning methods, as a checkpoint stores them."""
    methods = getattr(model, "methods", ())  # A user's model may mean something else by it.
    methods = methods if isinstance(methods, tuple | list) else ()
    descriptions = [method.describe() for method in methods if hasattr(method, "describe")]
    return sorted(descriptions, key=lambda description: description["kind"])
