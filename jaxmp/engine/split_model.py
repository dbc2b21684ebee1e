"""Splits an NNX model into the segments that the training step runs."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxmp.engine import losses, streams, user_errors
from jaxmp.engine.abstract_params import AbstractModule, is_trained, variables_of
from jaxmp.engine.functional import FunctionalModel
from jaxmp.engine.segments import Segment, SegmentFunction
from jaxmp.engine.written_state import run_read_only
from jaxmp.mesh import TENSOR, manual_size
from jaxmp.nn import StagedModel, fold_keys
from jaxmp.parallel import collectives
from jaxmp.parallel.weight import Weight, WithSink, sink_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree

type Measure = Callable[[Any, PyTree, PyTree], PyTree]

_OUTER, _BLOCK = "outer", "block"


def why_not_split(model: nnx.Module) -> str | None:
    """Says why the model must run as one segment, its `loss`, or returns None if it can be split.

    Running `begin`, the blocks and `finish` in turn equals `loss` only while a StagedModel inherits
    `loss` and `stream`. Splitting one that overrides them would train without the override.
    """
    if isinstance(model, FunctionalModel):
        return "a Linen module or a loss function has no blocks"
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
        outer, blocks = self._parts(model)
        self.num_blocks = len(blocks)
        # A copy of the model whose arrays are their own numbers shows which ones the parts share.
        whole = AbstractModule(model)
        paths = list(trees.by_path(whole.variables))
        numbered = whole.with_values({path: np.array(n) for n, path in enumerate(paths)})
        numbered_outer, numbered_blocks = self._parts(numbered)

        def paths_by_name(prefix: str, module: nnx.Module) -> dict[KeyPath, KeyPath]:
            return {(prefix, *name): paths[n] for name, n in _arrays(module).items()}

        self._outer = AbstractModule(outer)
        self._outer_paths = paths_by_name(_OUTER, numbered_outer)
        self._block_paths = [paths_by_name(_BLOCK, block) for block in numbered_blocks]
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
        try:
            return losses.count(model, batch)
        except (TypeError, AttributeError) as error:
            if "ShapedArray" not in str(error):
                raise
            raise TypeError(
                "count may read only the batch, and it reads one of the model's arrays. Put that "
                "array in the batch, or compute it within count."
            ) from error

    def _parts(self, model: Any) -> tuple[Any, list[Any]]:
        """Returns the outer model and the blocks."""
        if not self._is_split:
            return model, []
        outer = copy.copy(model)
        del outer.blocks
        return outer, list(model.blocks)

    def _jit(self, run: Callable[..., Any], block: AbstractModule | None = None) -> SegmentFunction:
        """Makes a function of arrays from `run(outer, [block,] hidden, batch, keys)`."""
        abstract = {_OUTER: self._outer} | ({_BLOCK: block} if block else {})
        state = {prefix: module.variables for prefix, module in abstract.items()}
        variables, arrays = trees.variables_by_path(state), trees.by_path(state)
        weak = [p for p, x in arrays.items() if x.weak_type and not is_trained(variables.get(p))]

        def function(values: Any, hidden: PyTree, microbatch: PyTree, index: jax.Array) -> PyTree:
            batch, keys = microbatch
            keys = fold_keys(keys, index) if self._is_split else keys
            is_shard = block is not None and self._sequence_parallel and manual_size(TENSOR) > 1
            own_positions = jax.tree.leaves(hidden)[0].shape[1] if is_shard else None

            def run_modules(values: Any) -> tuple[PyTree, Any, Any]:
                modules = _build(abstract, values, keys, own_positions)
                before = _named_arrays(modules)
                with collectives.partial_gradients(True), user_errors.explained():
                    result = run(*modules.values(), hidden, batch, keys)
                return result, before, _named_arrays(modules)

            values = values | {name: _weakly_typed(values[name]) for name in weak}
            if any(isinstance(x, WithSink) for x in values.values()):
                return run_modules(values)[0]  # Every segment is also traced without sinks.
            return run_read_only(run_modules, values)

        sink_dtypes = {p: sink_dtype(x) for p, x in variables.items() if isinstance(x, Weight)}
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
            loss = losses.summed_loss(outer, batch, keys)
        if getattr(loss, "shape", None) != losses.count(outer, batch).shape:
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


def _build(
    abstract: Mapping[str, AbstractModule], values: Any, keys: Any, own_positions: int | None
) -> dict[str, Any]:
    """Returns a segment's modules with their arrays, and with their dropout ready or off."""
    modules = {}
    for number, (prefix, like) in enumerate(abstract.items()):
        own = {name[1:]: x for name, x in values.items() if name[0] == prefix}
        modules[prefix] = module = like.with_values(own)
        streams.set_mode(module, training=keys is not None)
        if like.has_streams:
            key = streams.microbatch_key(keys, own_positions)
            streams.reseed(module, jax.random.fold_in(key, number))
    return modules


def _weakly_typed(x: jax.Array) -> jax.Array:
    """Makes a constant such as `jnp.array(0.5)` take the other operand's dtype, as it first did.

    It loses that when it is stacked or saved, and would then widen bf16 activations to fp32.
    """
    return jnp.vectorize(functools.partial(lax.full_like, x.dtype.type(0).item()))(x)


def _arrays(module: nnx.Module) -> dict[KeyPath, Any]:
    return trees.by_path(variables_of(module))


def _named_arrays(modules: Mapping[str, nnx.Module]) -> dict[KeyPath, Any]:
    return {(name, *p): x for name, module in modules.items() for p, x in _arrays(module).items()}
