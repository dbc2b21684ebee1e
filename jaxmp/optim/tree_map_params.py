"""Lets `optax.tree_map_params` pair our states with trees that are shaped like the parameters.

That function calls `init` on a placeholder to learn which fields of a state mirror the parameters,
and then runs `jax.tree.map(f, field, *rest, is_leaf=is_leaf)` on each. Our fields hold None for a
parameter that needs no such array, and a `ScaledArray` for a compact moment, where `rest` has one
leaf. `jax.tree.map` refuses both unless `is_leaf` accepts them, and stored states fix their layout.

Optax has no hook for this, and `init` is the only code of ours that it calls. So `init` extends `f`
and `is_leaf` in that one running call, by assigning to its variables as a debugger does.
"""

import ctypes
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import optax

from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree
from jaxmp_kernels.scaled import is_scaled

_CODE = inspect.unwrap(optax.tree_utils.tree_map_params).__code__


def prepare_if_placeholder(tree: PyTree) -> bool:
    """Returns whether `tree` is `optax.tree_map_params`'s placeholder, and prepares that call."""
    frame = None if jax.tree.leaves(tree) else inspect.currentframe()
    while frame is not None and frame.f_code is not _CODE:
        frame = frame.f_back
    if frame is None:
        return False
    _assign(frame, _extended(frame.f_locals["f"], frame.f_locals["is_leaf"]))
    return True


def _extended(f: Callable[..., Any], is_leaf: Callable[[Any], bool] | None) -> dict[str, Any]:
    """Returns an `f` that skips None and visits a moment's values and scales, and its `is_leaf`."""

    def is_callers_leaf(node: Any) -> bool:
        return is_leaf is not None and is_leaf(node)

    def visit(node: Any, *rest: Any) -> Any:
        if is_callers_leaf(node):
            return f(node, *rest)
        # Our states hold no NNX variables, so `rest` may have one where `node` has an array.
        return jax.tree.map(lambda array: f(array, *trees.bare(rest)), node)

    return {"f": visit, "is_leaf": lambda x: x is None or is_scaled(x) or is_callers_leaf(x)}


def _assign(frame: FrameType, variables: dict[str, Any]) -> None:
    frame.f_locals.update(variables)
    if sys.version_info < (3, 13):  # Until then, `f_locals` is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
