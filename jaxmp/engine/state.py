"""The training state, its shardings, and the form in which the optimizer sees the parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine import apply_optimizer
from jaxmp.engine.data_shards import DataShards, plan_layouts
from jaxmp.engine.mirrors import Mirrors
from jaxmp.engine.pipeline import reshard
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.mesh import DATA, tracing_on
from jaxmp.optim import padding
from jaxmp.optim.base import Optimizer, unwrap
from jaxmp.optim.layout import LeafLayout, sharded_over
from jaxmp.optim.state import find_states
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class TrainState(NamedTuple):
    """`step` counts the batches seen, also skipped ones. `params` is nested as the model is.

    With a pipeline the blocks' parameters are stacked, and ZeRO may pad a sharded array.
    `TrainStep.unstack` undoes both.
    """

    step: jax.Array
    params: PyTree
    optimizer: PyTree

    @property
    def frozen(self) -> None:
        """Nothing is frozen, because the whole model is trained."""


class TunedState(NamedTuple):
    """`frozen` holds what no step writes to: the base model of adapters, and constant tables."""

    step: jax.Array
    params: PyTree
    optimizer: PyTree
    frozen: PyTree


type State = TrainState | TunedState


def with_frozen(state: State, frozen: PyTree) -> State:
    trained = state.step, state.params, state.optimizer
    return TrainState(*trained) if frozen is None else TunedState(*trained, frozen)


class StatePlan:
    """Lays out, creates and updates the state.

    `jaxmp.adamw` and `jaxmp.muon` update a pipeline's stacks as they are stored, and padded
    shards too. Any other optimizer gets the logical tree from `pipeline/reshard.py`, and keeps its
    state in that form. It gets padding only without a pipeline, and if `optim/padding.py` agrees.

    Attributes:
        params: is the form in which the state holds the parameters.
        layouts: says how each reduced gradient is sharded.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        stacks: Stacks,
        grad_dtypes: Mapping[KeyPath, Any],
        zero_stage: int,
        pad_shards: bool,
    ) -> None:
        pads = stacks.mesh.shape[DATA] > 1 and (zero_stage > 1 or pad_shards)
        stored_tx = None
        if (stacks.members or pads) and isinstance(tx, Optimizer):
            stored_tx = unwrap(tx).for_stacked(stacks.logical, stacks.stacked_paths)
        self._stacks, self._keeps_stored_form = stacks, stored_tx is not None
        self._reshards = bool(stacks.members) and stored_tx is None
        if self._reshards:
            reshard.warn_of_replicated(stacks)
        if pads and stored_tx is None:
            self.layouts = _layouts_for(tx, stacks)
        else:
            self.layouts = plan_layouts(stacks, pad=pads)
        # At stage 1 the optimizer takes its own shards, unless they need padding.
        gives_shards = zero_stage > 1 or any(x.padding for x in self.layouts.values())
        self._updated = DataShards(stacks, self.layouts if gives_shards else {})
        self.params = self._updated if zero_stage == 3 else DataShards(stacks, {})
        if zero_stage > 1:
            self._updated.warn_of_replicated()

        updated = self._updated.abstract
        leaves = {p: x.update(dtype=grad_dtypes[p]) for p, x in trees.by_path(updated).items()}
        with tracing_on(stacks.mesh):
            params = self._eval_shape(self._to_logical, updated)
            grads = self._eval_shape(self._to_logical, trees.rebuild(updated, leaves))
            self._updater = apply_optimizer.Updater(stored_tx or tx, grads, params)
            optimizer = self._eval_shape(self._updater.init, params)
            ours = jax.tree.leaves(find_states(optimizer))
            if not gives_shards and not any(sharded_over(x, DATA) for x in ours):
                self.layouts = plan_layouts(stacks, None)
            optimizer = self._updater.abstract_after_a_step(grads, optimizer, params)
        self._mirrors = Mirrors(optimizer, self._updated)
        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        state = TrainState(step, self.params.abstract, self._mirrors.abstract)
        self.abstract = jax.tree.map(self._on_mesh, state)

    def init(self, params: PyTree) -> TrainState:
        """Returns the initial state for the stored `params`."""
        like = self.abstract.step, self.abstract.optimizer

        def step_and_optimizer(params: PyTree) -> Any:
            values = 0, self._updater.init(self._for_optimizer(params))
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), values, like)

        step, optimizer = jax.jit(step_and_optimizer, out_shardings=shardings(like))(params)
        return TrainState(step, params, optimizer)

    @jax.named_scope("optimizer")
    def update(self, state: State, grads: PyTree, loss: jax.Array) -> apply_optimizer.UpdateResult:
        params = self._for_optimizer(state.params)
        result = self._updater.apply(self._to_logical(grads), state.optimizer, params, loss)
        new = result.params
        if self._reshards:
            new = reshard.to_stored(self._stacks, new, self._updated.specs)
        return result._replace(params=new if self.params.layouts else self._updated.gather(new))

    def unstack(self, state: State) -> State:
        return self._map_stored(DataShards.unstack, state)

    def stack(self, unstacked: State) -> State:
        return self._map_stored(DataShards.stack, unstacked, self.abstract)

    def _map_stored(self, convert: Callable[..., PyTree], state: State, *others: Any) -> State:
        """Calls `convert(shards, *trees)` for each of the states' trees that has a stored form."""
        states, optimizer = (state, *others), state.optimizer
        if self._keeps_stored_form:
            fields = [name for name, x in optimizer._asdict().items() if isinstance(x, dict)]
            new = {
                name: convert(self._updated, *(getattr(s.optimizer, name) for s in states))
                for name in fields
            }
            optimizer = optimizer._replace(**new)
        else:
            optimizer = self._mirrors.map(convert, *(s.optimizer for s in states))
        params = convert(self.params, *(s.params for s in states))
        return state._replace(params=params, optimizer=optimizer)

    def _for_optimizer(self, params: PyTree) -> PyTree:
        return self._to_logical(params if self.params.layouts else self._updated.take(params))

    def _to_logical(self, stored: PyTree) -> PyTree:
        return reshard.to_logical(self._stacks, stored) if self._reshards else stored

    def _eval_shape(self, function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        return jax.tree.map(self._on_mesh, jax.eval_shape(function, tree))

    def _on_mesh(self, x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self._stacks.mesh, x.sharding.spec if x.sharding else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _layouts_for(tx: optax.GradientTransformation, stacks: Stacks) -> dict[KeyPath, LeafLayout]:
    """Returns padded layouts for an optimizer that jaxmp does not know, if it can take them."""
    layouts = plan_layouts(stacks, pad=not stacks.members)
    padded = DataShards(stacks, {path: x for path, x in layouts.items() if x.padding})
    with tracing_on(stacks.mesh):
        if padded.layouts and not padding.ignores_padding(tx, stacks.stored, padded.abstract):
            return plan_layouts(stacks)
    return layouts


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, tree)


def bytes_per_device(tree: PyTree) -> int:
    """Returns the bytes that one device holds of these arrays, which may be abstract."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
