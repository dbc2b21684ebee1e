"""Checks and evaluates hyperparameters, which are numbers, arrays, schedules or parameter masks."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.policy import is_float
from jaxmp.utils import trees
from jaxmp.utils.ranges import COUNT, NON_NEGATIVE, Range
from jaxmp.utils.trees import KeyPath, PyTree


def check_number(name: str, value: Any, bounds: Range) -> None:
    """Checks the range of a Python number, but only the type of an array, which may be traced."""
    _check_scalar(name, value)
    if isinstance(value, numbers.Real):
        bounds.check(name, value)


def check_rate(name: str, value: Any) -> None:
    """Checks a learning rate or a weight decay. `at_step` checks what a schedule returns."""
    if not callable(value):
        check_number(name, value, NON_NEGATIVE)


def check_count(name: str, value: int) -> None:
    """Checks an argument of a released function, where True has always counted as 1."""
    COUNT.check(name, 1 if value is True else value)


def at_step(name: str, value: Any, count: jax.Array) -> jax.typing.ArrayLike:
    """Returns the value of a number or a schedule after `count` steps."""
    if callable(value):
        value = value(count)
        _check_scalar(name, value)
    return value


def _check_scalar(name: str, value: Any) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number and getattr(value, "shape", None) != ():
        raise TypeError(f"{name} must be one number, not {value!r}.")
    if is_float(value) and jnp.dtype(value.dtype).itemsize < 4:
        raise TypeError(
            f"{name} is {value.dtype}, too coarse for a hyperparameter (0.999 becomes 1.0 in "
            "bfloat16). Pass it in float32. optax.inject_hyperparams casts to the parameters' "
            "dtype unless you give it hyperparam_dtype=jnp.float32."
        )


def check_mask(mask: Any, setting: str) -> None:
    """Refuses a mask that holds anything but booleans. A function is checked once it has run."""
    if not trees.is_function(mask):
        _check_entries(mask, setting)


def read_mask(mask: Any, tree: PyTree, paths: list[KeyPath], setting: str) -> dict[KeyPath, bool]:
    """Returns whether `mask` selects each of `paths`."""
    if trees.is_function(mask):
        mask = mask(tree)
    _check_entries(mask, setting)
    entries = trees.per_leaf(mask, tree, paths, setting)
    return {path: bool(entry) for path, entry in entries.items()}


def _check_entries(mask: Any, setting: str) -> None:
    # A mask of None is refused. Within a tree, None is no leaf, and selects nothing.
    entries: dict[KeyPath, Any] = {(): None} if mask is None else trees.by_path(mask)
    for path, entry in entries.items():
        is_number = isinstance(entry, int | float | np.generic | np.ndarray | jax.Array)
        if not (is_number and np.ndim(entry) == 0 and np.asarray(entry).item() in (0, 1)):
            where = f" for {trees.name(path)}" if path else ""
            raise TypeError(
                f"{setting} must be True or False for each parameter, but it is {entry!r}{where}. "
                "Give a tree of booleans, a prefix of one, or a function that returns one. To "
                "select by name, write lambda params: {name: name == 'head' for name in params}."
            )
