"""Calls a user's loss with what its signature asks for, and turns a mean into a sum.

The engine works with a summed loss and a count of what it sums. A loss that comes with no `count`
is the mean over its microbatch, as in `jaxmp.value_and_grad`, so its count is the samples.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxmp.engine import streams
from jaxmp.parallel.accumulation import leading_size
from jaxmp.utils.trees import PyTree

_ONE_KEY = ("key", "rng")
_MODES = {"train": True, "training": True, "is_training": True, "deterministic": False}
"""These are the values in training."""
_KNOWN = frozenset({"keys", *_ONE_KEY, *_MODES})
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

type Options = dict[str, bool]
"""Says of each known argument that a loss takes whether the step sets it, or its user has."""


def options_of(
    loss: Callable[..., Any], leading: tuple[str, ...], name: str, known: frozenset[str] = _KNOWN
) -> Options:
    """Returns the known arguments that `loss` takes after the `leading` ones."""
    signature = inspect.signature(loss)
    try:
        given = signature.bind_partial(*leading).arguments
    except TypeError:
        given = None
    rest = [x for x in signature.parameters.values() if x.name not in (given or ())]
    required = {x.name for x in rest if x.default is x.empty and x.kind not in _VARIADIC}
    if given is None or required - known:
        raise TypeError(
            f"The step calls {name}({', '.join(leading)}), but it takes "
            f"({', '.join(signature.parameters)}). Put all inputs in the batch, as a tuple or a "
            "dict. For dropout it may also take arguments named key, keys, train or deterministic."
        )
    bound = _bound_keywords(loss)
    return {x.name: x.name not in bound for x in rest if x.name in known}


def _bound_keywords(function: Callable[..., Any]) -> set[str]:
    """Returns the keywords that `functools.partial` has set, also beneath a decorator."""
    inner = inspect.unwrap(function, stop=lambda x: isinstance(x, functools.partial))
    if not isinstance(inner, functools.partial):
        return set()
    return inner.keywords.keys() | _bound_keywords(inner.func)


def call(loss: Callable[..., Any], options: Options, keys: jax.Array | None, *leading: Any) -> Any:
    """Calls `loss`. In evaluation its `key` is None, unless another argument tells it the mode."""
    training = keys is not None
    values: dict[str, Any] = {name: training == x for name, x in _MODES.items()} | {"keys": keys}
    wants_key = [name for name in _ONE_KEY if options.get(name)]
    has_key = training or bool(options.keys() & _MODES.keys())
    for number, name in enumerate((*_ONE_KEY, "rngs")):
        if name in options:  # A model's own streams fold smaller numbers into this key.
            key = jax.random.fold_in(streams.microbatch_key(keys), 2**30 + number)
            values[name] = nnx.Rngs(key) if name == "rngs" else key if has_key else None
    try:
        return loss(*leading, **{name: values[name] for name in options if options[name]})
    except Exception as error:
        if wants_key and not has_key:
            error.add_note(
                f"jaxmp: in evaluation the loss's {min(wants_key)} is None, for no dropout. To "
                "get a key there too, give the loss an argument named train or deterministic."
            )
        raise


def loss_options(model: Any) -> Options | None:
    """Returns `options_of` a model's `loss`, or None for the plain call `loss(batch, keys)`.

    A model with `count` gets the plain call if it can take it, as a StagedModel does. Its further
    arguments keep their defaults. The exception is a flag in the place of `keys`.
    """
    signature = inspect.signature(model.loss)
    second = list(signature.parameters)[1:2]
    if has_count(model) and _MODES.keys().isdisjoint(second):
        with contextlib.suppress(TypeError):
            signature.bind("batch", "keys")
            return None
    return options_of(model.loss, ("batch",), f"{type(model).__name__}.loss", _KNOWN | {"rngs"})


def summed_loss(model: Any, batch: PyTree, keys: jax.Array | None) -> Any:
    """Returns the sum that `count` counts, from the `loss` of a model that runs as one segment."""
    options = loss_options(model)
    loss = model.loss(batch, keys) if options is None else call(model.loss, options, keys, batch)
    if has_count(model):
        return loss
    if getattr(loss, "shape", None) != ():
        raise TypeError(
            "The loss must be one number, the microbatch's mean, but has the shape "
            f"{jax.tree.map(jnp.shape, loss)}. Take its mean, and return nothing beside it."
        )
    return loss.astype(jnp.float32) * leading_size(batch)


def count(model: Any, batch: PyTree) -> jax.Array:
    return jnp.asarray(model.count(batch) if has_count(model) else leading_size(batch))


def has_count(model: Any) -> bool:
    count = getattr(model, "count", None)  # A layer or a variable may have that name too.
    return callable(count) and not isinstance(count, nnx.Variable | nnx.Module | linen.Module)
