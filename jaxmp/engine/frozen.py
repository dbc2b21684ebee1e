"""A model's frozen weights within the training step: the base, and its inference tables."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxmp.engine import fingerprint, hooks
from jaxmp.engine.abstract_params import abstract_params
from jaxmp.engine.init import Maker, overriding
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.engine.split_model import Template
from jaxmp.engine.state import State
from jaxmp.nn.derived import deriving_modules
from jaxmp.nn.embedding import unpadded_rows
from jaxmp.parallel.weight import Frozen
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class FrozenPlan:
    """They lie on the mesh as parameters do. `stages` is as `Stacks` takes it."""

    def __init__(self, model: nnx.Module, stages: Mapping[KeyPath, int], mesh: Mesh) -> None:
        types = abstract_params(model, mesh, Frozen) or None
        self.stacks = Stacks(types, stages, dict.fromkeys(trees.by_path(types)), mesh)
        modules = dict(deriving_modules(model))
        self._deriving = {path: Template(module) for path, module in modules.items()}
        self._mesh, self._rows = mesh, unpadded_rows(model)
        self.methods = hooks.describe_methods(model)
        self.tables = [(*path, name) for path, x in modules.items() for name in x.derived]
        self.base_paths = trees.by_path(types).keys() - self.tables

    def build_base(self, make: Maker) -> PyTree:
        """The stored tree, with zeros for the tables."""
        types = trees.by_path(self.stacks.logical)

        def zeros(path: KeyPath) -> np.ndarray:
            return np.zeros(types[path].shape, types[path].dtype)

        return self.stacks.build(overriding(make, self.tables, zeros))

    def refreshed(self, state: State) -> PyTree:
        """`state.frozen`, with the tables that its parameters give."""
        if not self._deriving:
            return state.frozen
        leaves = trees.by_path(state.frozen) | trees.by_path(state.params)
        for home, template in self._deriving.items():
            own = {p[len(home) :]: x for p, x in leaves.items() if p[: len(home)] == home}
            with jax.set_mesh(self._mesh):
                (module := template.filled(own)).refresh()
            leaves |= {(*home, name): getattr(module, name).get_value() for name in module.derived}
        return trees.rebuild(state.frozen, leaves)

    def identity(self, frozen: PyTree) -> str | None:
        """The fingerprint of the base, if there is one."""
        leaves = trees.by_path(frozen)
        with jax.set_mesh(self._mesh):
            sums = {p: fingerprint.row_sums(x) for p, x in leaves.items() if p not in self.tables}
        for stack, paths in self.stacks.members.items():
            pieces = zip(paths, np.split(sums.pop(stack), len(paths)), strict=True)
            sums |= {path: piece for path, piece in pieces if path}
        unpadded = {path: x[: self._rows.get(path)] for path, x in sums.items()}
        return fingerprint.of_sums(unpadded) if sums else None
