"""Checks and evaluates hyperparameters, which may be Python numbers, arrays or schedules."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxmp.policy import is_float
from jaxmp.utils.ranges import COUNT, Range


def check_number(name: str, value: Any, bounds: Range) -> None:
    """Checks the range of a Python number, but only the type of an array, which may be traced."""
    _check_scalar(name, value)
    if isinstance(value, numbers.Real):
        bounds.check(name, value)


def check_count(name: str, value: int) -> None:
    COUNT.check(name, 1 if value is True else value)  # As an argument, True is Python's 1.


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
