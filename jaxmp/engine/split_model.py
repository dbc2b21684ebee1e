"""Cuts an NNX model into the chain of parts that `jaxmp.parallel` runs."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.engine.segments import Call, Part
from jaxmp.nn import StagedModel, fold_keys
from jaxmp.parallel import collectives
from jaxmp.parallel.weight import Weight, sink_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree

type Measure = Callable[[Any, PyTree, PyTree], PyTree]

_TRUNK, _BLOCK = "trunk", "block"


class Template:
    """A module without its arrays."""

    def __init__(self, module: nnx.Module) -> None:
        self.graph, variables = nnx.split(module)
        self.variables = jax.tree.map(jax.typeof, variables)  # Keeps no array alive.

    def filled(self, values: Mapping[KeyPath, Any]) -> Any:
        return nnx.merge(self.graph, trees.rebuild(self.variables, values))

    def is_like(self, other: "Template") -> bool:
        flat = jax.tree.flatten
        return self.graph == other.graph and flat(self.variables) == flat(other.variables)


def is_staged(model: nnx.Module) -> bool:
    """Whether its parts in order are its loss, which an override of their order could change."""
    return isinstance(model, StagedModel) and all(
        getattr(type(model), name) is getattr(StagedModel, name) for name in ("loss", "stream")
    )


class Chain:
    """A microbatch is a pair: the user's batch, and a dropout key for each sample or None.

    The trunk is the model without its blocks. Any other model is all trunk, and one part.
    """

    def __init__(self, model: Any, *, sequence_parallel: bool) -> None:
        self._is_staged, self._sequence_parallel = is_staged(model), sequence_parallel
        trunk, blocks = model, []
        if self._is_staged:
            trunk, blocks = copy.copy(model), list(model.blocks)
            del trunk.blocks
        self.layers = len(blocks)
        paths = {id(variable): path for path, variable in _variables(model).items()}

        def names(prefix: str, module: nnx.Module) -> dict[KeyPath, KeyPath]:
            return {(prefix, *name): paths[id(x)] for name, x in _variables(module).items()}

        self._trunk, self._trunk_paths = Template(trunk), names(_TRUNK, trunk)
        self._block_paths = [names(_BLOCK, block) for block in blocks]
        self._begin, self._finish = self._part(self._run_begin), self._part(self._run_finish)
        kinds: list[tuple[Template, Part]] = []
        self._blocks = []
        for template in map(Template, blocks):
            part = next((part for kind, part in kinds if kind.is_like(template)), None)
            if part is None:
                part = self._part(self._run_block, template)
                kinds.append((template, part))
            self._blocks.append(part)

    def owners(self) -> dict[KeyPath, int]:
        """The block of each parameter that no other block, nor the trunk, holds."""
        holders = [self._trunk_paths, *self._block_paths]
        uses = collections.Counter(path for paths in holders for path in paths.values())
        return {
            path: number
            for number, paths in enumerate(self._block_paths)
            for path in paths.values()
            if uses[path] == 1
        }

    def calls(self, homes: Mapping[KeyPath, KeyPath], measure: Measure | None = None) -> list[Call]:
        """`homes` has the stored path of each parameter that moved. `measure` replaces the loss."""

        def call(part: Part, own: dict[KeyPath, KeyPath]) -> Call:
            paths = self._trunk_paths | own
            return Call(part, tuple((name, homes.get(p, p)) for name, p in paths.items()))

        if measure is not None and not self._is_staged:
            raise TypeError("measure takes the last block's stream, so it needs a StagedModel.")
        last = self._finish
        if measure is not None:
            last = self._part(functools.partial(self._run_measure, measure))
        if not self._is_staged:
            return [call(last, {})]
        return [call(self._begin, {}), *map(call, self._blocks, self._block_paths), call(last, {})]

    def count(self, batch: PyTree) -> jax.Array:
        types = trees.by_path(self._trunk.variables)
        return jnp.asarray(self._trunk.filled(types).count(batch))

    def _part(self, run: Callable[..., PyTree], block: Template | None = None) -> Part:
        templates = {_TRUNK: self._trunk} | ({_BLOCK: block} if block else {})

        def function(values: Any, stream: PyTree, microbatch: PyTree, number: jax.Array) -> PyTree:
            modules = [
                template.filled({name[1:]: x for name, x in values.items() if name[0] == prefix})
                for prefix, template in templates.items()
            ]
            batch, keys = microbatch
            with collectives.partial_gradients():
                return run(
                    *modules, stream, batch, fold_keys(keys, number) if self._is_staged else keys
                )

        sinks = {
            (prefix, *name): sink_dtype(variable)
            for prefix, template in templates.items()
            for name, variable in trees.variables_by_path(template.variables).items()
            if isinstance(variable, Weight)
        }
        return Part(function, sinks)

    def _run_begin(self, trunk: Any, _: None, batch: PyTree, keys: Any) -> PyTree:
        return self._on_positions(collectives.own_positions, trunk.begin(batch, keys))

    def _run_block(self, trunk: Any, block: Any, stream: PyTree, batch: PyTree, keys: Any) -> Any:
        with collectives.sequence_parallelism(self._sequence_parallel):
            return trunk.run_block(block, stream, batch, keys)

    def _run_finish(self, trunk: Any, stream: PyTree, batch: PyTree, keys: Any) -> jax.Array:
        if self._is_staged:
            whole = self._on_positions(collectives.gather_positions, stream)
            loss = trunk.finish(whole, batch, keys)
        else:
            loss = trunk.loss(batch, keys)
        if getattr(loss, "shape", None) != jnp.shape(trunk.count(batch)):
            raise TypeError(
                "The model's loss must be one number, or one for each that count gives, not the "
                f"shape {jax.tree.map(jnp.shape, loss)}. Sum it."
            )
        return loss.astype(jnp.float32)

    def _run_measure(
        self, measure: Measure, trunk: Any, stream: PyTree, batch: PyTree, _: None
    ) -> PyTree:
        return measure(trunk, self._on_positions(collectives.gather_positions, stream), batch)

    def _on_positions(self, move: Callable[[jax.Array], jax.Array], stream: PyTree) -> PyTree:
        with collectives.sequence_parallelism(self._sequence_parallel):
            return jax.tree.map(move, stream)


def _variables(module: nnx.Module) -> dict[KeyPath, nnx.Variable[Any]]:
    return trees.variables_by_path(nnx.state(module))
