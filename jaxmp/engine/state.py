"""The training state: where it lies on the mesh, and how an optimizer gets at it."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine import apply_optimizer
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.mesh import tracing_on
from jaxmp.optim.base import for_stacked
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class TrainState(NamedTuple):
    step: jax.Array
    """Batches seen, skipped ones included."""
    params: PyTree
    """Nested dictionaries of arrays, as the model's attributes are nested.

    With a pipeline the blocks are stacked. `TrainStep.unstack` takes them apart.
    """
    optimizer: PyTree

    @property
    def frozen(self) -> None:
        """The whole model is trained."""


class TunedState(NamedTuple):
    """The `TrainState` of a model with adapters, which are its `params`."""

    step: jax.Array
    params: PyTree
    optimizer: PyTree
    frozen: PyTree
    """The base, in the form of `params`. No step writes to it."""


type State = TrainState | TunedState


def with_frozen(state: State, frozen: PyTree) -> State:
    trained = state.step, state.params, state.optimizer
    return TrainState(*trained) if frozen is None else TunedState(*trained, frozen)


class StatePlan:
    """`jaxmp.adamw` steps the stacks as they lie.

    Any other optimizer might take a norm over a layer, or tell layers apart by name. It gets the
    logical tree, spread over the pipeline axis, and keeps its state in that form.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        stacks: Stacks,
        grad_dtypes: Mapping[KeyPath, jnp.dtype],
        mesh: Mesh,
    ) -> None:
        joined = tx
        if stacks.members:
            joined = for_stacked(tx, stacks.logical, stacks.stored, stacks.homes)
        self._spreads = joined is None
        self._stacks, self._mesh = stacks, mesh
        if self._spreads:
            stacks.warn_of_undivided()
        grads = {
            path: x.update(dtype=grad_dtypes[path])
            for path, x in trees.by_path(stacks.stored).items()
        }
        with tracing_on(mesh):
            params = self._types(self._as_seen, stacks.stored)
            seen = self._types(self._as_seen, trees.rebuild(stacks.stored, grads))
            self._updater = apply_optimizer.Updater(tx if joined is None else joined, seen, params)
            optimizer = self._types(self._updater.init, params)
            self.scatters = apply_optimizer.is_sharded(optimizer)
            """Whether gradients are reduce-scattered."""
            optimizer = self._updater.types_after_a_step(seen, optimizer, params)
        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        self.abstract = jax.tree.map(self._placed, TrainState(step, stacks.stored, optimizer))

    def first(self, params: PyTree) -> TrainState:
        """From the stored parameters."""

        def rest(params: PyTree) -> Any:
            optimizer = self._updater.init(self._as_seen(params))
            cast = jax.tree.map(_as_type, optimizer, self.abstract.optimizer)
            return jnp.zeros((), jnp.int32), cast

        places = shardings((self.abstract.step, self.abstract.optimizer))
        step, optimizer = jax.jit(rest, out_shardings=places)(params)
        return TrainState(step, params, optimizer)

    def apply(self, state: State, grads: PyTree, loss: jax.Array) -> apply_optimizer.Applied:
        if not self._spreads:
            return self._updater.apply(grads, state.optimizer, state.params, loss)
        params = self._stacks.spread(state.params)
        done = self._updater.apply(self._stacks.spread(grads), state.optimizer, params, loss)
        return done._replace(params=self._stacks.collect(done.params))

    def convert(self, move: Callable[..., PyTree], state: State, *others: Any) -> State:
        """Applies `move` to each tree of the state that is stacked, as `jax.tree.map` would."""
        states, optimizer = (state, *others), state.optimizer
        if not self._stacks.members:
            return state
        if not self._spreads:
            mirrors = [name for name, x in optimizer._asdict().items() if isinstance(x, dict)]
            moved = {name: move(*(getattr(s.optimizer, name) for s in states)) for name in mirrors}
            optimizer = optimizer._replace(**moved)
        return state._replace(params=move(*(s.params for s in states)), optimizer=optimizer)

    def _as_seen(self, stored: PyTree) -> PyTree:
        return self._stacks.spread(stored) if self._spreads else stored

    def _types(self, function: Callable[[PyTree], PyTree], tree: PyTree) -> PyTree:
        return jax.tree.map(self._placed, jax.eval_shape(function, tree))

    def _placed(self, x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self._mesh, x.sharding.spec if x.sharding else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.sharding, tree)


def bytes_per_device(tree: PyTree) -> int:
    """Of arrays or their types."""
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _as_type(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jnp.asarray(x, like.dtype)
