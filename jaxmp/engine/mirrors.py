"""The arrays of any optimizer's state that are padded because their parameters are."""

from collections import defaultdict
from collections.abc import Callable

import jax

from jaxmp.engine.data_shards import DataShards
from jaxmp.optim import padding
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.scaled import is_scaled


class Mirrors:
    """Finds them in the `optimizer` state that was made for the parameters of `shards`.

    Attributes:
        abstract: is that abstract state, with each such array sharded as its parameter is.
    """

    def __init__(self, optimizer: PyTree, shards: DataShards) -> None:
        padded = [path for path, layout in shards.layouts.items() if layout.padding]
        params, leaves = trees.by_path(shards.abstract), trees.by_path(optimizer)
        self._shards = shards
        # A state may hold several trees like the parameters', such as Adam's two moments.
        self._copies: dict[KeyPath, dict[KeyPath, KeyPath]] = defaultdict(dict)
        for path, param in padding.find_mirrors(optimizer, {p: params[p] for p in padded}).items():
            self._copies[path[: len(path) - len(param)]][param] = path
            if isinstance(x := leaves.get(path), jax.ShapeDtypeStruct):
                leaves[path] = x.update(sharding=params[param].sharding)
        self.abstract = trees.rebuild(optimizer, leaves) if self._copies else optimizer

    def map(self, convert: Callable[..., PyTree], optimizer: PyTree, *others: PyTree) -> PyTree:
        """Replaces them by `convert(shards, tree, *other trees)`, as `DataShards.stack` gives."""
        if not self._copies:
            return optimizer
        given = [trees.by_path(x, is_scaled) for x in (optimizer, *others)]
        new, like = dict(given[0]), self._shards.stacks.stored
        for paths in self._copies.values():
            arrays = ({param: leaves[path] for param, path in paths.items()} for leaves in given)
            result = convert(self._shards, *(trees.rebuild(like, x) for x in arrays))
            new |= {paths[param]: x for param, x in trees.by_path(result, is_scaled).items()}
        return trees.rebuild(optimizer, new, is_scaled)
