"""Makes Flax count a model's bare arrays as its state, also where they are traced or abstract.

Flax does so for a concrete array. It takes the others for static settings, so a model that the
step traces would differ from the one that its user builds.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.pytreelib import DATA_REGISTRY

from jaxmp.utils import trees


@contextlib.contextmanager
def traced_as_state() -> Iterator[None]:
    """Within a trace, lets a module hold a traced array as it would hold a concrete one.

    Marking the arrays afterwards would be too late: `nnx.vmap` stacks only what is state by then.
    """
    kind = type(jax.lax.iota(np.int32, 1))
    was_registered = kind in DATA_REGISTRY
    nnx.register_data_type(kind)
    try:
        yield
    finally:
        if not was_registered:  # The user's other code should find Flax as it was.
            DATA_REGISTRY.discard(kind)


def check_none_escaped(model: nnx.Module) -> None:
    """Raises if a model that a trace has returned holds an array that Flax left behind in it."""
    for path, x in nnx.iter_graph(model):
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                f"The array {trees.name(tuple(map(str, path)))} was made under a transform such as "
                "nnx.vmap, where Flax took it for a static setting. Wrap it in nnx.Variable."
            )


def abstract_as_state(model: nnx.Module) -> nnx.Module:
    """Marks the model's abstract arrays as state, in place, and returns it.

    Only an attribute of a pytree module can be marked. Within a tuple or a dict, and in a module
    that is no pytree, zeros stand in for the array.
    """
    for node in [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.Pytree)]:
        for name, x in list(vars(node).items()):
            if _is_abstract(x) and not jax.tree_util.all_leaves([node]):
                abstract = jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
                setattr(node, name, nnx.data(abstract))
            elif any(map(_is_abstract, jax.tree.leaves(x, nnx.is_data))):
                setattr(node, name, nnx.data(jax.tree.map(_stand_in, x, is_leaf=nnx.is_data)))
    return model


def _is_abstract(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct)


def _stand_in(x: Any) -> Any:
    """Returns zeros that take no memory, unless NumPy lacks the type: a key, or a weak one."""
    if not _is_abstract(x):
        return x
    with jax.set_mesh(None):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.zeros(x.shape, x.dtype)
        if x.weak_type:
            return jnp.full(x.shape, x.dtype.type(0).item())
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)
