"""Splits an NNX model into the segments that the training step runs."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.engine.abstract_params import AbstractModule
from jaxmp.engine.segments import Segment, SegmentFunction
from jaxmp.nn import StagedModel, fold_keys
from jaxmp.parallel import collectives
from jaxmp.parallel.weight import Weight, sink_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree

type Measure = Callable[[Any, PyTree, PyTree], PyTree]

_OUTER, _BLOCK = "outer", "block"


def why_not_split(model: nnx.Module) -> str | None:
    """Says why the model must run as one segment, its `loss`, or returns None if it can be split.

    Running `begin`, the blocks and `finish` in turn equals `loss` only while a StagedModel inherits
    `loss` and `stream`. Splitting one that overrides them would train without the override.
    """
    if not isinstance(model, StagedModel):
        return f"{type(model).__name__} is not a StagedModel"
    for method in ("loss", "stream"):
        if getattr(type(model), method) is not getattr(StagedModel, method):
            return f"{type(model).__name__} overrides {method}"
    return None


class SplitModel:
    """Makes the segments `begin`, one per block, and `finish`, or else the one segment `loss`.

    Every segment gets the outer model, which is the model without its blocks. A segment's
    microbatch is a pair: the user's batch, and a dropout key per sample or None.
    """

    def __init__(self, model: Any, *, sequence_parallel: bool) -> None:
        self._why_not_split, self._sequence_parallel = why_not_split(model), sequence_parallel
        self._is_split = self._why_not_split is None
        outer, blocks = model, []
        if self._is_split:
            outer, blocks = copy.copy(model), list(model.blocks)
            del outer.blocks
        self.num_blocks = len(blocks)
        paths = {id(variable): path for path, variable in _variables(model).items()}

        def paths_by_name(prefix: str, module: nnx.Module) -> dict[KeyPath, KeyPath]:
            return {(prefix, *name): paths[id(x)] for name, x in _variables(module).items()}

        self._outer, self._outer_paths = AbstractModule(outer), paths_by_name(_OUTER, outer)
        self._block_paths = [paths_by_name(_BLOCK, block) for block in blocks]
        self._begin, self._finish = self._jit(self._run_begin), self._jit(self._run_finish)
        self._blocks: list[SegmentFunction] = []
        distinct: dict[AbstractModule, SegmentFunction] = {}
        for block in map(AbstractModule, blocks):
            twin = next(filter(block.is_like, distinct), block)
            if twin is block:
                distinct[block] = self._jit(self._run_block, block)
            self._blocks.append(distinct[twin])

    def owning_blocks(self) -> dict[KeyPath, int]:
        """Maps each parameter that belongs to one block alone to that block's index."""
        holders = [self._outer_paths, *self._block_paths]
        uses = collections.Counter(path for paths in holders for path in paths.values())
        return {
            path: index
            for index, paths in enumerate(self._block_paths)
            for path in paths.values()
            if uses[path] == 1
        }

    def segments(
        self, stacked_paths: Mapping[KeyPath, KeyPath], measure: Measure | None = None
    ) -> list[Segment]:
        """Binds the segments to the stored parameters. `measure` takes the place of `finish`."""

        def bind(function: SegmentFunction, block_paths: dict[KeyPath, KeyPath]) -> Segment:
            paths = (self._outer_paths | block_paths).items()
            return Segment(function, tuple((name, stacked_paths.get(p, p)) for name, p in paths))

        if not self._is_split:
            if measure is not None:
                raise TypeError(
                    "measure takes the last block's hidden states, so it needs a StagedModel that "
                    f"runs block by block, but {self._why_not_split}."
                )
            return [bind(self._finish, {})]
        last = self._finish
        if measure is not None:
            last = self._jit(functools.partial(self._run_measure, measure))
        return [bind(self._begin, {}), *map(bind, self._blocks, self._block_paths), bind(last, {})]

    def count(self, batch: PyTree) -> jax.Array:
        model = self._outer.with_values(trees.by_path(self._outer.variables))
        return jnp.asarray(model.count(batch))

    def _jit(self, run: Callable[..., Any], block: AbstractModule | None = None) -> SegmentFunction:
        """Makes a function of arrays from `run(outer, [block,] hidden, batch, keys)`."""
        abstract = {_OUTER: self._outer} | ({_BLOCK: block} if block else {})

        def function(values: Any, hidden: PyTree, microbatch: PyTree, index: jax.Array) -> PyTree:
            modules = [
                module.with_values({name[1:]: x for name, x in values.items() if name[0] == prefix})
                for prefix, module in abstract.items()
            ]
            batch, keys = microbatch
            keys = fold_keys(keys, index) if self._is_split else keys
            with collectives.partial_gradients(True):
                return run(*modules, hidden, batch, keys)

        sink_dtypes = {
            (prefix, *name): sink_dtype(variable)
            for prefix, module in abstract.items()
            for name, variable in trees.variables_by_path(module.variables).items()
            if isinstance(variable, Weight)
        }
        return SegmentFunction(function, sink_dtypes)

    def _run_begin(self, outer: Any, _: None, batch: PyTree, keys: Any) -> PyTree:
        return self._reshard_sequence(collectives.own_positions, outer.begin(batch, keys))

    def _run_block(self, outer: Any, block: Any, hidden: PyTree, batch: PyTree, keys: Any) -> Any:
        with collectives.sequence_parallelism(self._sequence_parallel):
            return outer.run_block(block, hidden, batch, keys)

    def _run_finish(self, outer: Any, hidden: PyTree, batch: PyTree, keys: Any) -> jax.Array:
        if self._is_split:
            hidden = self._reshard_sequence(collectives.gather_positions, hidden)
            loss = outer.finish(hidden, batch, keys)
        else:
            loss = outer.loss(batch, keys)
        if getattr(loss, "shape", None) != jnp.shape(outer.count(batch)):
            raise TypeError(
                "The model's loss must be one number, or one for each number that count returns, "
                f"but has the shape {jax.tree.map(jnp.shape, loss)}. Sum it."
            )
        return loss.astype(jnp.float32)

    def _run_measure(self, measure: Measure, outer: Any, hidden: Any, batch: Any, _: None) -> Any:
        return measure(outer, self._reshard_sequence(collectives.gather_positions, hidden), batch)

    def _reshard_sequence(self, reshard: Callable[[Any], Any], hidden: PyTree) -> PyTree:
        with collectives.sequence_parallelism(self._sequence_parallel):
            return jax.tree.map(reshard, hidden)


def _variables(module: nnx.Module) -> dict[KeyPath, nnx.Variable[Any]]:
    return trees.variables_by_path(nnx.state(module))
