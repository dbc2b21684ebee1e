"""Explains the errors that JAX and Flax raise in a user's model only because the step runs it."""

import contextlib
from collections.abc import Iterator

from flax import errors

from jaxmp.engine.written_state import WRITTEN_STATE

_MISFITS = (
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
    errors.ScopeParamShapeError,
    errors.ScopeVariableNotFoundError,
)
_ANNOTATED = (
    "The model has a sharding annotation, such as with_sharding_constraint or out_sharding, but "
    "the step runs it on each device's own shard of the batch. Remove the annotation: zero_stage=3 "
    "shards the weights. To keep it, write your own step with jaxmp.value_and_grad."
)
# Each entry has the error's types, a phrase in its text, and the cause with the way out.
_EXPLANATIONS = (
    (
        errors.ModifyScopeVariableError,
        "",
        f"The forward pass writes to a Linen collection, and {WRITTEN_STATE}",
    ),
    (
        _MISFITS,
        "",
        "params= does not fit the Linen module. Give all that its init returns, for a batch of the "
        "same kind.",
    ),
    (
        NotImplementedError,
        "Closing over inputs to shard_map",
        "The loss closes over an array that lies on a mesh. Make it a NumPy array, or an attribute "
        "of an NNX model. If the loss itself calls device_put or reshard, remove that call.",
    ),
    (
        NotImplementedError,
        "only implemented for the threefry2x32",
        "This sampler takes only JAX's own keys, and the step's draw for each sample. Give the "
        "loss an argument named keys, and jax.vmap the sampler over those.",
    ),
    (
        ValueError,
        "is not found in mesh",
        "The model names a mesh axis that the step does not have. Remove that sharding annotation: "
        "zero_stage=3 shards any weights, and the layers of jaxmp.nn take a tensor axis.",
    ),
    (ValueError, "can only refer to Auto axes", _ANNOTATED),
    (ValueError, "of type Auto or Manual", _ANNOTATED),
    (ValueError, "contains a manual axes", _ANNOTATED),
    (ValueError, "should match the mesh of sharding", _ANNOTATED),
    (ValueError, "cannot change the size of the mesh", _ANNOTATED),
    (
        NameError,
        "unbound axis name",
        "The model calls a collective over an axis that the step does not have. The step averages "
        "the loss and the gradients itself, so remove a pmean of those. Its data axis is 'data'.",
    ),
)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Replaces those errors with a ValueError that names the way out. Others pass as they are."""
    try:
        yield
    except Exception as error:
        for kinds, phrase, explanation in _EXPLANATIONS:
            if isinstance(error, kinds) and phrase in str(error):
                if str(error).startswith(explanation):  # An inner use has explained it.
                    raise
                raise ValueError(f"{explanation} ({error})") from error
        raise
