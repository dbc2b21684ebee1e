"""One jitted training step over a mesh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.engine import apply_optimizer
from jaxmp.engine import init as creation
from jaxmp.engine.abstract_params import abstract_params
from jaxmp.engine.forward_backward import Passes, Stored
from jaxmp.engine.frozen import FrozenPlan
from jaxmp.engine.init import ModelSource
from jaxmp.engine.model_checks import check_model, check_same_model, check_same_weights
from jaxmp.engine.overlap import ReduceSpec
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.engine.pipeline.stages import divide_model
from jaxmp.engine.split_model import Chain, Measure, Template
from jaxmp.engine.state import State, StatePlan, TrainState, shardings, with_frozen
from jaxmp.mesh import DATA, PIPELINE, TENSOR, tracing_on
from jaxmp.nn.derived import reading_derived
from jaxmp.nn.embedding import unpadded_rows
from jaxmp.optim import layout as layouts
from jaxmp.parallel import accumulation
from jaxmp.parallel.host_weights import PretrainedWeights, Weights
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree

_GPU_OPTIONS = {
    # cuBLAS adds a weight gradient to its fp32 accumulator within the product; Triton does not.
    "xla_gpu_enable_triton_gemm": False,
    # Merged query, key and value products have to be sliced and joined again for cuDNN.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_SEVERAL_GPUS_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # With 1, a layer's tensor collectives and a gradient's reduction would take turns.
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
    # The buckets are made already. Merged again, they would wait for each other.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**10,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**10,
}


class StepMetrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array
    """The one that this step used."""
    skipped: jax.Array


def make_train_step(
    model: ModelSource,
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
) -> "TrainStep":
    """Builds the training step of `model` over the data, tensor and pipeline axes of `mesh`.

        step = jaxmp.make_train_step(lambda: Model(rngs=nnx.Rngs(0)), tx, mesh, microbatches=8)
        state = step.init()
        state, metrics = step(state, batch)

    Args:
        model: a `jaxmp.nn.StagedModel`, or a function that makes one. Given the function, `init`
            creates one block at a time. With no pipeline or sequence parallelism any module
            will do that has `loss(batch, keys)` and `count(batch)`, as a StagedModel has.
        tx: any Optax transformation; it is also given the loss, as `value`.
            A jaxmp optimizer on its own steps in place.
        mesh: from `jaxmp.make_mesh`.
        microbatches, accumulate_dtype, reduce_dtype: as in `jaxmp.value_and_grad`.
        virtual_stages: how many stages each pipeline rank holds. Above 1 they are interleaved.
        stage_layers: the number of blocks in each stage. By default as even as they can be.
        split_rank: the stage at which an encoder-decoder's decoder starts. By default the two
            share the stages as they share the blocks.
        sequence_parallel: the tensor ranks divide the positions of the blocks' stream.
        seed: for dropout.
    """
    if mesh.explicit_axes != (PIPELINE, DATA, TENSOR):
        raise ValueError(
            f"make_train_step needs the Explicit axes {(PIPELINE, DATA, TENSOR)}, but got {mesh}. "
            "Make the mesh with jaxmp.make_mesh."
        )
    accumulation.check_microbatches(microbatches)
    with tracing_on(mesh):
        module = creation.outline(model)
    check_model(module, mesh, sequence_parallel=sequence_parallel)
    chain = Chain(module, sequence_parallel=sequence_parallel)
    layers = divide_model(
        chain.layers,
        getattr(module, "encoder_blocks", 0),
        mesh.shape[PIPELINE],
        virtual_stages,
        stage_layers,
        split_rank,
    )

    template, types = Template(module), abstract_params(module, mesh, nnx.Param)
    paths = list(trees.by_path(types))
    kinds = accumulation.read_dtypes(template.variables, paths, accumulate_dtype, reduce_dtype)
    dtypes = {
        path: (storage, _sent_dtype(storage, sent))
        for path, storage, sent in zip(paths, *kinds, strict=True)
    }
    stage_of = {block: stage for stage, blocks in enumerate(layers) for block in blocks}
    stages = {path: stage_of[block] for path, block in chain.owners().items()}
    stacks = Stacks(types, stages, dtypes, mesh)
    dtypes = {stacks.homes.get(path, path): pair for path, pair in dtypes.items()}

    plan = StatePlan(tx, stacks, {path: sent for path, (_, sent) in dtypes.items()}, mesh)
    stored = trees.by_path(stacks.stored)
    places = layouts.plan(stored, DATA if plan.scatters else None, None).leaves
    reduce_specs = {
        path: ReduceSpec(*dtypes[path], place) for path, place in zip(stored, places, strict=True)
    }
    frozen = FrozenPlan(module, stages, mesh)
    passes = Passes(chain, stacks, frozen.stacks, layers, reduce_specs)
    return TrainStep(model, template, passes, plan, frozen, mesh, microbatches, seed)


class TrainStep:
    """See `make_train_step`. In a job of several processes, all call each method together."""

    def __init__(
        self,
        source: ModelSource,
        template: Template,
        passes: Passes,
        plan: StatePlan,
        frozen: FrozenPlan,
        mesh: Mesh,
        microbatches: int,
        seed: int,
    ) -> None:
        self._source, self._template, self._passes, self._plan = source, template, passes, plan
        self._mesh, self._microbatches, self._seed = mesh, microbatches, seed
        self._stacks, self._frozen = passes.stacks, frozen
        self._specs = self._stacks.specs, frozen.stacks.specs
        self._batch_sharding = NamedSharding(mesh, P(DATA))
        options: Any = None
        if isinstance(mesh, Mesh) and mesh.devices.flat[0].platform == "gpu":
            options = _GPU_OPTIONS | (_SEVERAL_GPUS_OPTIONS if mesh.size > 1 else {})
        self._jitted_step = jax.jit(self._step, donate_argnums=0, compiler_options=options)
        self._jitted_evaluate = jax.jit(
            self._evaluate, static_argnums=(0, 1), compiler_options=options
        )

    def init(
        self, model: ModelSource | None = None, *, pretrained: PretrainedWeights | None = None
    ) -> State:
        """The first state. It takes over the model's arrays, which the first step then consumes.

        Pass `model` if the step was made from an abstract one (`nnx.eval_shape`). Or pass
        `jaxmp.open_pretrained(name)`: its weights go straight to their devices, and what the
        parameters' dtype cannot hold of them goes into a jaxmp optimizer's master weights.
        Adapters that it lacks start as they are in the step's model.
        """
        if pretrained is not None and model is not None:
            raise ValueError("init takes its weights from a model or from pretrained. Give one.")
        own, source = self._abstract_model(), self._source if model is None else model
        weights = None if pretrained is None else pretrained.weights_for(own)
        with jax.set_mesh(self._mesh):
            if model is not None or isinstance(source, nnx.Module):  # It may have changed since.
                check_same_model(creation.outline(source), own)
            make = self._maker(source, weights)
            first = self._plan.first(self._stacks.build(make))
            state = with_frozen(first, self._frozen.stacks.build(make))
        if weights is None:
            return state
        state = self.unstack(state)
        return self.stack(state._replace(optimizer=creation.with_masters(state.optimizer, weights)))

    def load_frozen(self, base: ModelSource | PretrainedWeights | None = None) -> PyTree:
        """The `frozen` of a state, from what `init` takes or a model without adapters.

        Inference tables are zeros, since whatever reads one refreshes it.
        """
        if self._frozen.stacks.stored is None:
            return None
        own = self._abstract_model()
        with jax.set_mesh(self._mesh):
            if isinstance(base, PretrainedWeights):
                return self._frozen.build_base(self._maker(self._source, base.weights_for(own)))
            if base is not None:
                check_same_weights(creation.outline(base), own, self._frozen.base_paths)
            return self._frozen.build_base(
                self._maker(self._source if base is None else base, None)
            )

    def _maker(self, source: ModelSource, weights: Weights | None) -> creation.Maker:
        if weights is None:
            return creation.parameter_maker(source)
        optimizer = self.unstack(self.abstract_state()).optimizer
        return creation.pretrained_maker(weights, self._types(), optimizer, source)

    def _types(self) -> dict[trees.KeyPath, Any]:
        return trees.by_path(self._stacks.logical) | trees.by_path(self._frozen.stacks.logical)

    def _abstract_model(self) -> Any:
        return self._template.filled(self._types())

    def abstract_state(self) -> State:
        """The state's shapes, dtypes and shardings."""
        return with_frozen(self._plan.abstract, self._frozen.stacks.stored)

    def __call__(self, state: State, batch: PyTree) -> tuple[State, StepMetrics]:
        """Takes a step on the global `batch`. The old `state` cannot be used afterwards."""
        with jax.set_mesh(self._mesh):
            new, metrics = self._jitted_step(*self._arguments(state, batch))
        return with_frozen(new, state.frozen), metrics

    def lower(self, state: State, batch: PyTree) -> jax.stages.Lowered:
        with jax.set_mesh(self._mesh):
            return self._jitted_step.lower(*self._arguments(state, batch))

    def trace(self, batch: PyTree) -> jax.stages.Traced:
        """The step for the abstract state. This needs no devices."""
        with tracing_on(self._mesh):
            return self._jitted_step.trace(*self._arguments(self.abstract_state(), batch))

    def _arguments(self, state: State, batch: PyTree) -> tuple[State, PyTree, PyTree]:
        """The base goes in apart, so that it is neither donated nor returned."""
        return with_frozen(state, None), state.frozen, self._place(batch, self._microbatches)

    def evaluate(
        self,
        state: State,
        batch: PyTree,
        measure: Measure | None = None,
        *,
        microbatches: int | None = None,
    ) -> tuple[Any, jax.Array]:
        """The summed loss of `batch` without dropout, and the number of its terms.

        `measure(model, stream, microbatch)` takes the place of the model's `finish`. Its results,
        a pytree, are summed as the loss is. It compiles once for each function.
        """
        microbatches = self._microbatches if microbatches is None else microbatches
        accumulation.check_microbatches(microbatches)
        stored = state.params, self._frozen.refreshed(state)
        with jax.set_mesh(self._mesh), reading_derived():
            batch = self._place(batch, microbatches)
            return self._jitted_evaluate(microbatches, measure, stored, batch)

    def own_rows(self, size: int) -> np.ndarray:
        """The rows of a global batch of `size` that lie on this process's devices."""
        accumulation.check_batch(np.empty(size), 1, self._mesh.shape[DATA])
        shares = self._batch_sharding.addressable_devices_indices_map((size,)).values()
        return np.unique(np.concatenate([np.arange(size)[share] for share in shares]))

    def read_batch(self, size: int, read: Callable[[np.ndarray], PyTree]) -> PyTree:
        """A global batch of `size` rows, of which this process reads only its own: `read(rows)`."""
        sharding, rows = self._batch_sharding, self.own_rows(size)

        def place(x: np.ndarray) -> jax.Array:
            if len(x) != len(rows):
                raise ValueError(f"read was asked for {len(rows)} rows, but gave {len(x)}.")
            return jax.make_array_from_process_local_data(sharding, x, (size, *x.shape[1:]))

        return jax.tree.map(place, read(rows))

    def unstack(self, state: State) -> State:
        """`state`, or its types, with the names and shapes that it has on one device.

        Each block lies on its own pipeline rank. The arrays share their memory with `state`.
        """
        unstacked = self._plan.convert(self._stacks.unstack, state)
        return with_frozen(unstacked, self._frozen.stacks.unstack(state.frozen))

    def stack(self, unstacked: State) -> State:
        """The inverse of `unstack`, also for a state from another mesh or from the host."""
        like = self.abstract_state()
        placed = jax.device_put(unstacked, shardings(self.unstack(like)))
        stacked = self._plan.convert(self._stacks.stack, placed, like)
        return with_frozen(stacked, self._frozen.stacks.stack(placed.frozen, like.frozen))

    def model(self, state: State) -> Any:
        """A model that holds the parameters of `state`. Every pipeline rank gets all blocks."""
        frozen = self._frozen.stacks.gathered(self._frozen.refreshed(state))
        params = self._stacks.gathered(state.params)
        return self._template.filled(trees.by_path(params) | trees.by_path(frozen))

    @property
    def reduce_specs(self) -> Mapping[trees.KeyPath, ReduceSpec]:
        """How each stored parameter's gradient is summed and sent."""
        return self._passes.reduce_specs

    @property
    def frozen_plan(self) -> FrozenPlan:
        return self._frozen

    @property
    def unpadded_rows(self) -> dict[trees.KeyPath, int]:
        """The rows that count in each table whose padding may differ from mesh to mesh."""
        return unpadded_rows(self._abstract_model())

    def _place(self, batch: PyTree, microbatches: int) -> PyTree:
        accumulation.check_batch(batch, microbatches, self._mesh.shape[DATA])
        if all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(batch)):
            return jax.tree.map(lambda x: x.update(sharding=self._batch_sharding), batch)
        return jax.device_put(batch, self._batch_sharding)

    def _step(self, state: State, frozen: PyTree, batch: PyTree) -> tuple[State, StepMetrics]:
        scale = apply_optimizer.loss_scale(state.optimizer)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        loss, grads = jax.shard_map(
            functools.partial(self._passes.gradients, self._microbatches),
            in_specs=(self._specs, P(DATA), P(), P()),
            out_specs=(
                P(),
                apply_optimizer.gradient_specs(state.params, scatter=self._plan.scatters),
            ),
            check_vma=False,
        )((state.params, frozen), batch, key, scale)
        done = self._plan.apply(state, grads, loss)
        metrics = StepMetrics(loss, done.grad_norm, scale, done.skipped)
        return TrainState(state.step + 1, done.params, done.optimizer), metrics

    def _evaluate(
        self, microbatches: int, measure: Measure | None, stored: Stored, batch: PyTree
    ) -> tuple[Any, jax.Array]:
        return jax.shard_map(
            functools.partial(self._passes.evaluate, microbatches, measure),
            in_specs=(self._specs, P(DATA)),
            out_specs=P(),
            check_vma=False,
        )(stored, batch)


def _sent_dtype(storage: accumulation.Storage, given: jnp.dtype | None) -> jnp.dtype:
    if given is not None:
        return given
    return jnp.dtype(jnp.float32) if isinstance(storage, str) else storage
