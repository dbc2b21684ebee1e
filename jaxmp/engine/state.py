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
from jaxmp.engine.pipeline import reshard
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.mesh import DATA, tracing_on
from jaxmp.optim.base import Optimizer, unwrap
from jaxmp.optim.layout import sharded_over
from jaxmp.optim.state import find_states
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class TrainState(NamedTuple):
    """`step` counts the batches seen, also skipped ones. `params` is nested as the model is.

    With a pipeline the blocks' parameters are stacked, and `TrainStep.unstack` takes them apart.
    """

    step: jax.Array
    params: PyTree
    optimizer: PyTree

    @property
    def frozen(self) -> None:
        """Nothing is frozen, because the whole model is trained."""


class TunedState(NamedTuple):
    """With adapters, `params` holds those, and `frozen` the base model, which no step writes to."""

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

    `jaxmp.adamw` is elementwise, so it updates a pipeline's stacks as they are stored. Any other
    optimizer gets the logical tree from `pipeline/reshard.py`, and keeps its state in that form.
    """

    def __init__(
        self, tx: optax.GradientTransformation, stacks: Stacks, grad_dtypes: Mapping[KeyPath, Any]
    ) -> None:
        stacked_tx = None
        if stacks.members and isinstance(tx, Optimizer):
            stacked_tx = unwrap(tx).for_stacked(stacks.logical, stacks.stored, stacks.stacked_paths)
        self._stacks, self._reshards = stacks, bool(stacks.members) and stacked_tx is None
        if self._reshards:
            reshard.warn_of_replicated(stacks)
        leaves = {p: x.update(dtype=grad_dtypes[p]) for p, x in stacks.stored_leaves.items()}
        with tracing_on(stacks.mesh):
            params = self._eval_shape(self._for_optimizer, stacks.stored)
            grads = self._eval_shape(self._for_optimizer, trees.rebuild(stacks.stored, leaves))
            self._updater = apply_optimizer.Updater(stacked_tx or tx, grads, params)
            optimizer = self._eval_shape(self._updater.init, params)
            ours = jax.tree.leaves(find_states(optimizer))
            self.uses_zero = any(sharded_over(x, DATA) for x in ours)
            optimizer = self._updater.abstract_after_a_step(grads, optimizer, params)
        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        self.abstract = jax.tree.map(self._on_mesh, TrainState(step, stacks.stored, optimizer))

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
        result = self._updater.apply(self._for_optimizer(grads), state.optimizer, params, loss)
        if self._reshards:
            return result._replace(params=reshard.to_stored(self._stacks, result.params))
        return result

    def map_stacked(self, convert: Callable[..., PyTree], state: State, *others: Any) -> State:
        """Applies `convert` to each of the states' stacked trees, as `jax.tree.map` would."""
        states, optimizer = (state, *others), state.optimizer
        if not self._stacks.members:
            return state
        if not self._reshards:
            fields = [name for name, x in optimizer._asdict().items() if isinstance(x, dict)]
            new = {name: convert(*(getattr(s.optimizer, name) for s in states)) for name in fields}
            optimizer = optimizer._replace(**new)
        return state._replace(params=convert(*(s.params for s in states)), optimizer=optimizer)

    def _for_optimizer(self, stored: PyTree) -> PyTree:
        return reshard.to_logical(self._stacks, stored) if self._reshards else stored

    def _eval_shape(self, function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        return jax.tree.map(self._on_mesh, jax.eval_shape(function, tree))

    def _on_mesh(self, x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self._stacks.mesh, x.sharding.spec if x.sharding else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, tree)


def bytes_per_device(tree: PyTree) -> int:
    """Returns the bytes that one device holds of these arrays, which may be abstract."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
