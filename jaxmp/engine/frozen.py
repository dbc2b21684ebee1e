"""The arrays that a step reads but does not train: a frozen base, derived values and constants."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from jaxmp.engine import fingerprint, hooks
from jaxmp.engine.abstract_params import AbstractModule, abstract_params, is_trained, variables_of
from jaxmp.engine.data_shards import DataShards, plan_layouts
from jaxmp.engine.init import Loader, overriding
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.engine.state import State
from jaxmp.nn.derived import deriving_modules
from jaxmp.nn.embedding import unpadded_rows
from jaxmp.parallel.weight import Frozen
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class FrozenPlan:
    """Shards and stacks those arrays as parameters are. `Stacks` explains `stages`.

    Attributes:
        base_paths: are the `Frozen` weights, which a checkpoint identifies but does not store.
        stored_paths: are the others, the derived values and the model's constant tables. Every data
            rank holds all of them.
    """

    def __init__(
        self, model: nnx.Module, stages: Mapping[KeyPath, int], trained: DataShards, sharded: bool
    ) -> None:
        mesh = trained.stacks.mesh
        self.methods = hooks.describe_methods(model)
        modules = dict(deriving_modules(model))
        self.derived_paths = [(*path, name) for path, x in modules.items() for name in x.derived]
        frozen = trees.by_path(variables_of(model, lambda x: isinstance(x, Frozen)))
        self.base_paths = frozen.keys() - self.derived_paths
        logical = abstract_params(model, mesh, lambda x: not is_trained(x))
        is_base = {path: path in self.base_paths for path in trees.by_path(logical)}
        self.stacks = Stacks(logical if is_base else None, stages, is_base, mesh)
        self.stored_paths = [path for path in is_base if not is_base[path]]
        self._stored_base = {self.stacks.stacked_paths.get(p, p) for p in self.base_paths}
        layouts = plan_layouts(self.stacks, pad=True) if sharded else {}
        base_layouts = {path: x for path, x in layouts.items() if path in self._stored_base}
        self.shards, self._trained = DataShards(self.stacks, base_layouts), trained
        self._deriving = {path: AbstractModule(module) for path, module in modules.items()}
        self.unpadded_rows = unpadded_rows(model)

    def build_base(self, load: Loader) -> PyTree:
        """Returns the stored tree, with zeros for the derived values."""

        def zeros(path: KeyPath) -> np.ndarray:
            like = self.stacks.logical_leaves[path]
            return np.zeros(like.shape, like.dtype)

        return self.shards.build(overriding(load, self.derived_paths, zeros))

    def refreshed(self, state: State) -> PyTree:
        """Returns `state.frozen`, with its derived values computed from the current parameters."""
        if not self._deriving:
            return state.frozen
        leaves = trees.by_path(state.frozen) | trees.by_path(state.params)
        for root, abstract in self._deriving.items():
            values = {
                path[len(root) :]: self.shards.gather_leaf(path, self._trained.gather_leaf(path, x))
                for path, x in leaves.items()
                if path[: len(root)] == root
            }
            with jax.set_mesh(self.stacks.mesh):
                module = abstract.with_values(values)
                module.refresh()
            leaves |= {(*root, name): getattr(module, name).get_value() for name in module.derived}
        return trees.rebuild(state.frozen, leaves)

    def identity(self, frozen: PyTree) -> str | None:
        """Returns the base model's fingerprint, or None if nothing is frozen."""
        base = {p: x for p, x in trees.by_path(frozen).items() if p in self._stored_base}
        with jax.set_mesh(self.stacks.mesh):
            hashes = {
                path: fingerprint.hash_rows(self.shards.gather_leaf(path, x))
                for path, x in base.items()
            }
        for stack in self.stacks.members.keys() & base.keys():
            paths = self.stacks.members[stack]
            members = zip(paths, np.split(hashes.pop(stack), len(paths)), strict=True)
            hashes |= {path: rows for path, rows in members if path}
        unpadded = {path: rows[: self.unpadded_rows.get(path)] for path, rows in hashes.items()}
        return fingerprint.of_row_hashes(unpadded) if hashes else None
