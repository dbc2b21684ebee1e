"""`make_train_step`: one `jit` that holds a `shard_map` for the gradients, then the optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine import apply_optimizer, compiler_options, functional, streams, user_errors
from jaxmp.engine import init as loading
from jaxmp.engine.abstract_params import (
    AbstractModule,
    abstract_params,
    is_layer_variable,
    is_trained,
)
from jaxmp.engine.forward_backward import ForwardBackward, without_empty
from jaxmp.engine.frozen import FrozenPlan
from jaxmp.engine.init import ModelSource, as_module
from jaxmp.engine.model_checks import check_model, check_same_model, check_same_weights
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.engine.pipeline.stages import divide_model
from jaxmp.engine.split_model import Measure, SplitModel
from jaxmp.engine.state import State, StatePlan, TrainState, shardings, with_frozen
from jaxmp.engine.state_check import check_layout, placed
from jaxmp.mesh import DATA, PIPELINE, TENSOR, tracing_on
from jaxmp.nn.derived import reading_derived
from jaxmp.optim.hyperparams import check_count
from jaxmp.parallel.accumulation import check_batch
from jaxmp.parallel.host_weights import PretrainedWeights, Weights
from jaxmp.parallel.reducer import ReduceSpec, gradient_dtypes
from jaxmp.utils import trees
from jaxmp.utils.ranges import ZERO_STAGE
from jaxmp.utils.trees import KeyPath, PyTree


class StepMetrics(NamedTuple):
    """`loss_scale` is the scale that this step used, not the next one's."""

    loss: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array
    skipped: jax.Array


def make_train_step(
    model: ModelSource | Callable[..., Any],
    tx: optax.GradientTransformation,
    mesh: Mesh,
    *,
    microbatches: int = 1,
    virtual_stages: int = 1,
    stage_layers: Sequence[int] | None = None,
    split_rank: int | None = None,
    sequence_parallel: bool = False,
    accumulate_dtype: Any = None,
    reduce_dtype: Any = None,
    seed: int = 0,
    zero_stage: int = 1,
    pad_shards: bool = False,
    params: PyTree = None,
) -> "TrainStep":
    """Builds the training step of `model` over the data, tensor and pipeline axes of `mesh`.

        step = jaxmp.make_train_step(lambda: Model(rngs=nnx.Rngs(0)), tx, mesh, microbatches=8)
        state = step.init()
        state, metrics = step(state, batch)

    Args:
        model: a `jaxmp.nn.StagedModel`, or a function that makes one. Given the function, `init`
            creates one block at a time. Without pipeline and sequence parallelism, any module
            with `loss(batch)` will do. With `params`, it is a Linen module that has such a method,
            or a function `loss(params, batch)`. A loss is the microbatch's mean, unless the module
            has `count(batch)`, and then its sum.
        tx: any Optax transformation. It is also given the loss, as `value`. A jaxmp optimizer on
            its own updates the parameters in place.
        mesh: a mesh from `jaxmp.make_mesh`.
        microbatches, accumulate_dtype, reduce_dtype: as in `jaxmp.value_and_grad`.
        virtual_stages: how many stages each pipeline rank holds. Above 1 they are interleaved.
        stage_layers: the number of blocks in each stage. By default they are split evenly.
        split_rank: the stage at which an encoder-decoder's decoder starts. By default each
            side gets stages in proportion to its blocks.
        sequence_parallel: whether the tensor ranks shard the sequence axis of the hidden states.
        seed: the seed of the dropout masks.
        zero_stage: what the data ranks shard. At 1 it is the state of an optimizer that has
            `shard_axis="data"`. At 2 it is any optimizer's state and the gradients, which are then
            reduced in every microbatch. At 3 it is also the parameters, trained or frozen.
        pad_shards: whether stage 1 pads a matrix that the data ranks do not divide, as the other
            stages do, so that its state is sharded too. That changes the state's shapes.
        params: the parameters of a Linen module or a loss function, or a function of no arguments
            that makes them. Such a model trains over the data axis only.
    """
    if mesh.explicit_axes != (PIPELINE, DATA, TENSOR):
        raise ValueError(
            f"make_train_step needs the Explicit axes {(PIPELINE, DATA, TENSOR)}, but got {mesh}. "
            "Make the mesh with jaxmp.make_mesh."
        )
    check_count("microbatches", microbatches)
    ZERO_STAGE.check("zero_stage", zero_stage)
    model = functional.adapt(model, params)
    with tracing_on(mesh):
        module = as_module(model)
    check_model(module, mesh, sequence_parallel=sequence_parallel)
    split = SplitModel(module, sequence_parallel=sequence_parallel)
    encoder, ranks = getattr(module, "encoder_blocks", 0), mesh.shape[PIPELINE]
    stage_blocks = divide_model(
        split.num_blocks, encoder, ranks, virtual_stages, stage_layers, split_rank
    )
    stage_of = {block: stage for stage, blocks in enumerate(stage_blocks) for block in blocks}
    stages = {path: stage_of[block] for path, block in split.owning_blocks().items()}

    abstract, trained = AbstractModule(module), abstract_params(module, mesh, is_trained)
    paths = trees.by_path(trained)
    dtypes = gradient_dtypes(abstract.variables, paths, accumulate_dtype, reduce_dtype)
    stacks = Stacks(trained, stages, dtypes, mesh)
    dtypes = {stacks.stacked_paths.get(path, path): pair for path, pair in dtypes.items()}
    sent = {path: dtype for path, (_, dtype) in dtypes.items()}
    plan = StatePlan(tx, stacks, sent, zero_stage, pad_shards)
    specs = {path: ReduceSpec(*dtypes[path], layout) for path, layout in plan.layouts.items()}
    frozen = FrozenPlan(module, stages, plan.params, sharded=zero_stage == 3)
    passes = ForwardBackward(
        split, plan.params, frozen.shards, stage_blocks, specs, shards_gradients=zero_stage > 1
    )
    return TrainStep(model, abstract, passes, plan, frozen, microbatches, seed)


class TrainStep:
    """`make_train_step` returns this. All processes of a job must call each method together."""

    def __init__(
        self,
        source: ModelSource,
        module: AbstractModule,
        passes: ForwardBackward,
        plan: StatePlan,
        frozen_plan: FrozenPlan,
        microbatches: int,
        seed: int,
    ) -> None:
        self.reduce_specs, self.frozen_plan = passes.reduce_specs, frozen_plan
        self.unpadded_rows = frozen_plan.unpadded_rows
        self._source, self._module, self._passes, self._plan = source, module, passes, plan
        self._microbatches, self._seed = microbatches, seed
        self._trained, self._frozen = passes.trained, passes.frozen
        self._specs = self._trained.specs, self._frozen.specs
        self._mesh = mesh = self._trained.stacks.mesh
        self._batch_sharding = NamedSharding(mesh, P(DATA))
        gathers_weights = bool(self._trained.layouts or self._frozen.layouts)
        options = compiler_options.for_mesh(mesh, gathers_weights=gathers_weights)
        self._jitted_step = jax.jit(self._step, donate_argnums=0, compiler_options=options)
        self._jitted_evaluate = jax.jit(
            self._evaluate, static_argnums=(0, 1), compiler_options=options
        )

    def init(
        self, model: ModelSource | None = None, *, pretrained: PretrainedWeights | None = None
    ) -> State:
        """Returns the initial state. It takes over the model's arrays, which a step then donates.

        Pass `model` if the step was made from an abstract one (`nnx.eval_shape`). Or pass
        `jaxmp.open_pretrained(name)`: its weights go straight to their devices, and a jaxmp
        optimizer's master weights keep the bits that 16-bit parameters drop. Parameters that it
        lacks, such as adapters, get their values from the step's model. For a step that was made
        with `params`, `model` is other such parameters, and they are copied.
        """
        if pretrained is not None and model is not None:
            raise ValueError("init takes its weights from a model or from pretrained. Give one.")
        expected, source = self._abstract_model(), self._source if model is None else model
        if model is not None and isinstance(expected, functional.FunctionalModel):
            source = expected.with_params(model)
        weights = None if pretrained is None else pretrained.weights_for(expected)
        with jax.set_mesh(self._mesh):
            if model is not None or isinstance(source, nnx.Module):  # It may have changed since.
                check_same_model(as_module(source), expected)
            load = self._loader(source, weights)
            trained = self._plan.init(self._trained.build(load))
            state = with_frozen(trained, self._frozen.build(load))
        if weights is None:
            return state
        state = self.unstack(state)
        return self.stack(state._replace(optimizer=loading.with_masters(state.optimizer, weights)))

    def load_frozen(self, base: ModelSource | PretrainedWeights | None = None) -> PyTree:
        """Returns a state's `frozen`, from anything that `init` takes or a model without adapters.

        Values derived from trained parameters are zeros, because they are refreshed before use.
        """
        if self._frozen.abstract is None:
            return None
        expected, source, weights = self._abstract_model(), self._source, None
        with jax.set_mesh(self._mesh):
            if isinstance(base, PretrainedWeights):
                weights = base.weights_for(expected)
            elif base is not None:
                check_same_weights(as_module(base), expected, self.frozen_plan.base_paths)
                source = base
            return self.frozen_plan.build_base(self._loader(source, weights))

    def abstract_state(self) -> State:
        """Returns the state's shapes, dtypes and shardings."""
        return with_frozen(self._plan.abstract, self._frozen.abstract)

    def __call__(self, state: State, batch: PyTree) -> tuple[State, StepMetrics]:
        """Takes a step on the global `batch`. The old `state` cannot be used afterwards."""
        state = placed(state, self.abstract_state())
        with jax.set_mesh(self._mesh), user_errors.explained():
            new, metrics = self._jitted_step(*self._arguments(state, batch))
        return with_frozen(new, state.frozen), metrics

    def lower(self, state: State, batch: PyTree) -> jax.stages.Lowered:
        with jax.set_mesh(self._mesh), user_errors.explained():
            return self._jitted_step.lower(*self._arguments(state, batch))

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """Traces the step for the abstract state, which needs no devices."""
        with tracing_on(self._mesh), user_errors.explained():
            return self._jitted_step.trace(*self._arguments(self.abstract_state(), batch))

    def evaluate(
        self,
        state: State,
        batch: PyTree,
        measure: Measure | None = None,
        *,
        microbatches: int | None = None,
    ) -> tuple[Any, jax.Array]:
        """Returns the summed loss of `batch` without dropout, and the model's `count` of it.

        `measure(model, stream, microbatch)` takes the place of the model's `finish`. Its results,
        a pytree, are summed as the loss is. It compiles once for each function.
        """
        microbatches = self._microbatches if microbatches is None else microbatches
        check_count("microbatches", microbatches)
        state = self._checked(state)
        stored = state.params, self.frozen_plan.refreshed(state)
        with jax.set_mesh(self._mesh), reading_derived(), user_errors.explained():
            batch = self._shard_batch(batch, microbatches)
            return self._jitted_evaluate(microbatches, measure, stored, batch)

    def own_rows(self, size: int) -> np.ndarray:
        """Returns the rows of a global batch of `size` that this process's devices hold."""
        check_batch(np.empty(size), 1, self._mesh.shape[DATA])
        slices = self._batch_sharding.addressable_devices_indices_map((size,)).values()
        return np.unique(np.concatenate([np.arange(size)[rows] for rows in slices]))

    def read_batch(self, size: int, read: Callable[[np.ndarray], PyTree]) -> PyTree:
        """Returns a global batch of `size` rows. Each process calls `read` for its `own_rows`."""
        sharding, rows = self._batch_sharding, self.own_rows(size)

        def to_global(x: np.ndarray) -> jax.Array:
            if len(x) != len(rows):
                raise ValueError(f"read was asked for {len(rows)} rows, but gave {len(x)}.")
            return jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:]))

        return jax.tree.map(to_global, read(rows))

    def unstack(self, state: State) -> State:
        """Returns `state`, which may be abstract, with the names and shapes of a one-device run.

        Each block stays on its pipeline rank. The arrays share their memory with `state`, but for
        those that ZeRO padded, which are copied to as many data ranks as divide them.
        """
        check_layout(state, self.abstract_state())
        return with_frozen(self._plan.unstack(state), self._frozen.unstack(state.frozen))

    def stack(self, unstacked: State) -> State:
        """Undoes `unstack`, also for a state from another mesh or from the host."""
        like = self.abstract_state()
        state = jax.device_put(unstacked, shardings(self.unstack(like)))
        return with_frozen(self._plan.stack(state), self._frozen.stack(state.frozen, like.frozen))

    def model(self, state: State) -> Any:
        """Returns a model with the parameters of `state`. Every pipeline rank gets all blocks.

        Under ZeRO-3 no device gets the whole model. The layers of `jaxmp.nn` keep their shards, and
        gather a weight when they use it. Other weights, and padded ones, come as NumPy arrays.
        A step that was made with `params` returns a pytree like those. The result shares arrays
        with `state`, so the next step deletes them.
        """
        state = self._checked(state)
        variables = trees.variables_by_path(self._module.variables)
        gathering = {path for path, x in variables.items() if is_layer_variable(x)}
        leaves = self._frozen.for_model(self.frozen_plan.refreshed(state), gathering)
        model = self._module.with_values(leaves | self._trained.for_model(state.params, gathering))
        if self._module.has_streams:
            streams.reseed(model, jax.random.fold_in(jax.random.key(self._seed), int(state.step)))
        return model.values() if isinstance(model, functional.FunctionalModel) else model

    def _checked(self, state: State) -> State:
        check_layout(state, self.abstract_state())
        return placed(state, self.abstract_state())

    def _abstract_leaves(self) -> dict[KeyPath, Any]:
        return self._trained.stacks.logical_leaves | self._frozen.stacks.logical_leaves

    def _abstract_model(self) -> Any:
        return as_module(self._module.with_values(self._abstract_leaves()))

    def _loader(self, source: ModelSource, weights: Weights | None) -> loading.Loader:
        if weights is None:
            return loading.model_loader(source)
        optimizer = self.unstack(self.abstract_state()).optimizer
        return loading.pretrained_loader(weights, self._abstract_leaves(), optimizer, source)

    def _arguments(self, state: State, batch: PyTree) -> tuple[State, PyTree, PyTree]:
        """Passes the frozen variables separately, so that they are neither donated nor returned."""
        return with_frozen(state, None), state.frozen, self._shard_batch(batch, self._microbatches)

    def _shard_batch(self, batch: PyTree, microbatches: int) -> PyTree:
        check_batch(batch, microbatches, self._mesh.shape[DATA])
        if all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(batch)):
            return jax.tree.map(lambda x: x.update(sharding=self._batch_sharding), batch)
        return jax.device_put(batch, self._batch_sharding)

    def _step(self, state: State, frozen: PyTree, batch: PyTree) -> tuple[State, StepMetrics]:
        check_layout(with_frozen(state, frozen), self.abstract_state())
        scale = apply_optimizer.loss_scale(state.optimizer)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        grad_specs = {path: spec.layout.state_spec for path, spec in self.reduce_specs.items()}
        loss, grads = jax.shard_map(
            functools.partial(self._passes.gradients, self._microbatches),
            in_specs=(self._specs, P(DATA), P(), P()),
            out_specs=(P(), trees.rebuild(state.params, grad_specs)),
            check_vma=False,
        )((state.params, frozen), batch, key, scale)
        result = self._plan.update(state, without_empty(grads), loss)
        metrics = StepMetrics(loss, result.grad_norm, scale, result.skipped)
        return TrainState(state.step + 1, result.params, result.optimizer), metrics

    def _evaluate(
        self, microbatches: int, measure: Measure | None, stored: PyTree, batch: PyTree
    ) -> tuple[Any, jax.Array]:
        return jax.shard_map(
            functools.partial(self._passes.evaluate, microbatches, measure),
            in_specs=(self._specs, P(DATA)),
            out_specs=P(),
            check_vma=False,
        )(stored, batch)
