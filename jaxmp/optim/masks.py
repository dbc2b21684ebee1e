"""Reads the masks that select parameters, for weight decay and for groups."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


def check(mask: Any, setting: str) -> None:
    """Refuses a mask that holds anything but booleans. A function is checked once it has run."""
    if not trees.is_function(mask):
        _check_entries(mask, setting)


def read(mask: Any, params: PyTree, paths: Iterable[KeyPath], setting: str) -> dict[KeyPath, bool]:
    """Returns whether `mask` selects each of `paths`."""
    if trees.is_function(mask):
        mask = mask(params)
    _check_entries(mask, setting)
    entries = trees.per_leaf(mask, params, paths, setting)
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
