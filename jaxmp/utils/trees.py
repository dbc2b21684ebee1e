"""Treats pytrees as dictionaries from paths, such as `("blocks", "0", "weight")`, to leaves.

Parameters, gradients, state and options are matched by path, not by tree structure, so that NNX
variables, Optax's masks and absent state leaves all line up.
"""

import collections
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.tree_util import all_leaves

from jaxmp_kernels import SplitArray

type KeyPath = tuple[str, ...]
type PyTree = Any


def bare(tree: PyTree) -> PyTree:
    """Returns `tree` with each NNX variable replaced by its value."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[KeyPath, Any]:
    """Returns the leaves of `tree`. By default a SplitArray counts as one leaf."""
    flat, _ = jax.tree.flatten_with_path(
        bare(tree), is_leaf or (lambda x: isinstance(x, SplitArray))
    )
    leaves = {_plain(path): leaf for path, leaf in flat}
    if len(leaves) < len(flat):
        [(twice, _)] = collections.Counter(_plain(path) for path, _ in flat).most_common(1)
        raise ValueError(f"Two arrays have the same path, {name(twice)}. Rename one of them.")
    return leaves


def variables_by_path(tree: PyTree) -> dict[KeyPath, Any]:
    flat, _ = jax.tree.flatten_with_path(tree, is_variable)
    return {_plain(path): node for path, node in flat if is_variable(node)}


def rebuild(
    tree: PyTree, leaves: Mapping[KeyPath, Any], is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """Returns a tree like `tree` that holds `leaves`, and None at any path that they lack."""
    return jax.tree.unflatten(
        jax.tree.structure(tree, is_leaf), [leaves.get(path) for path in by_path(tree, is_leaf)]
    )


def is_variable(node: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # If it is not loaded, there are no variables.
    return nnx is not None and isinstance(node, nnx.Variable)


def is_function(option: Any) -> bool:
    """Returns True for a function, but not for a dtype or a module, which are callable too."""
    return callable(option) and not isinstance(option, type) and all_leaves([option])


def per_leaf(
    option: Any, params: PyTree, paths: Iterable[KeyPath], setting: str, *whole: type
) -> dict[KeyPath, Any]:
    """Returns each path's value from one value, a prefix tree, or a function that gives either.

    A node of one of the types `whole` is one value, even if it is a pytree.
    """
    if is_function(option):
        option = option(params)
    given = by_path(option, lambda node: node is None or isinstance(node, whole))
    result = {}
    for path in paths:
        prefixes = [path[:n] for n in range(len(path) + 1) if path[:n] in given]
        if not prefixes:
            raise ValueError(
                f"{setting} has no entry for the parameter {name(path)}. Give it the structure of "
                "the parameters, or a prefix of that."
            )
        result[path] = given[prefixes[0]]
    return result


def check_same_paths(
    found: Iterable[KeyPath], params: Iterable[KeyPath], what: str, fix: str
) -> None:
    found, params = set(found), set(params)
    differences = []
    for label, paths in (("lacks", params - found), ("has an extra", found - params)):
        if paths:
            more = " and more" if len(paths) > 3 else ""
            differences.append(f"{label} {', '.join(map(name, sorted(paths)[:3]))}{more}")
    if differences:
        raise ValueError(
            f"The {what} tree does not match the parameters: it {' and '.join(differences)}. {fix}"
        )


def name(path: KeyPath) -> str:
    return repr("/".join(path)) if path else "at the root"


def _plain(path: jax.tree_util.KeyPath) -> KeyPath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
