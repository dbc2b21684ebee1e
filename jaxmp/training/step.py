"""One jitted training step over a mesh."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.nn import sample_keys
from jaxmp.nn.initializers import check_divides
from jaxmp.optim import trees
from jaxmp.optim.trees import PyTree
from jaxmp.parallel.accumulation import check_batch, split_batch
from jaxmp.parallel.gradients import result_dtypes, value_and_grad
from jaxmp.parallel.weight import Routed, Weight, tensor_spec
from jaxmp.training import update
from jaxmp_kernels.remainder import widen

_GPU_OPTIONS = {
    # cuBLAS adds a weight gradient to its fp32 accumulator within the product; Triton does not.
    "xla_gpu_enable_triton_gemm": False,
    # Merged query, key and value products have to be sliced and joined again for cuDNN.
    "xla_gpu_dot_merger_threshold_mb": 0,
}


class TrainState(NamedTuple):
    step: jax.Array
    """Batches seen, skipped ones included."""
    params: PyTree
    """Nested dictionaries of arrays, as the model's attributes are nested."""
    optimizer: PyTree


class StepMetrics(NamedTuple):
    loss: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array
    """The one that this step used."""
    skipped: jax.Array


def make_train_step(
    model: nnx.Module,
    tx: optax.GradientTransformation,
    mesh: Mesh,
    *,
    microbatches: int = 1,
    accumulate_dtype: Any = None,
    reduce_dtype: Any = None,
    seed: int = 0,
) -> "TrainStep":
    """Builds the training step of `model` over the data and tensor axes of `mesh`.

        step = jaxmp.make_train_step(model, tx, mesh)
        state = step.init()
        state, metrics = step(state, batch)

    Args:
        model: has `loss(batch, keys)`, the loss summed over a microbatch, with `keys` a dropout
            key for each sample or None; and `count(batch)`, the number of terms in that sum.
        tx: any Optax transformation; it is also given the loss, as `value`.
            A jaxmp optimizer on its own steps in place.
        mesh: from `jaxmp.make_mesh`.
        microbatches, accumulate_dtype, reduce_dtype: as in `jaxmp.value_and_grad`.
        seed: for dropout.
    """
    if mesh.explicit_axes != (PIPELINE, DATA, TENSOR):
        raise ValueError(
            f"make_train_step needs the Explicit axes {(PIPELINE, DATA, TENSOR)}, but got {mesh}. "
            "Make the mesh with jaxmp.make_mesh."
        )
    if mesh.shape[PIPELINE] > 1:
        raise ValueError(
            f"make_train_step has no pipeline schedule, but the mesh has {mesh.shape[PIPELINE]} "
            "stages. Use pipeline=1."
        )
    for method in ("loss", "count"):
        if not callable(getattr(model, method, None)):
            raise TypeError(
                f"{type(model).__name__} has no method {method!r}. Give it loss(batch, keys) and "
                "count(batch), or write your own step with jaxmp.value_and_grad."
            )
    return TrainStep(model, tx, mesh, microbatches, accumulate_dtype, reduce_dtype, seed)


class TrainStep:
    """See `make_train_step`."""

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        mesh: Mesh,
        microbatches: int,
        accumulate_dtype: Any,
        reduce_dtype: Any,
        seed: int,
    ) -> None:
        self._graph: nnx.GraphDef[Any] = nnx.graphdef(model)
        variables, others = nnx.state(model, nnx.Param), nnx.state(model, nnx.Not(nnx.Param))
        if other_paths := list(trees.by_path(others)):
            raise ValueError(
                f"make_train_step carries only nnx.Param variables, but the model also has "
                f"{trees.name(other_paths[0])}. Write your own step with jaxmp.value_and_grad."
            )
        self._model, self._tx, self._mesh = model, tx, mesh
        self._microbatches, self._seed = microbatches, seed
        self._variables = jax.tree.map(jax.typeof, variables)  # Keeps no array alive.
        self._specs = {
            path: _spec(path, variable, mesh)
            for path, variable in trees.variables_by_path(variables).items()
        }
        self._gradient_options = {
            "microbatches": microbatches,
            "accumulate_dtype": accumulate_dtype,
            "reduce_dtype": reduce_dtype,
        }
        self._scatter, self._abstract = self._plan()
        value_and_grad(model.loss, **self._gradient_options)  # Refuses bad options now.
        options = _GPU_OPTIONS if mesh.devices.flat[0].platform == "gpu" else None
        self._jitted_step = jax.jit(self._step, donate_argnums=0, compiler_options=options)
        self._jitted_evaluate = jax.jit(self._evaluate, compiler_options=options)

    def init(self, model: nnx.Module | None = None) -> TrainState:
        """The first state. It takes over the model's arrays, which the first step then consumes.

        Pass `model` if the step was made from an abstract one (`nnx.eval_shape`).
        """
        shardings = jax.tree.map(lambda x: x.sharding, self._abstract.params)
        with jax.set_mesh(self._mesh):
            params = jax.device_put(_params(model or self._model), shardings)
            state = TrainState(jnp.zeros((), jnp.int32), params, self._tx.init(params))
            # Optax starts moments in the parameters' dtype, and widens them at the first step.
            return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self._abstract)

    def abstract_state(self) -> TrainState:
        """The state's shapes, dtypes and shardings: the target for restoring a checkpoint."""
        return self._abstract

    def __call__(self, state: TrainState, batch: PyTree) -> tuple[TrainState, StepMetrics]:
        """Takes a step on the global `batch`. The old `state` cannot be used afterwards."""
        with jax.set_mesh(self._mesh):
            return self._jitted_step(state, self._place(batch))

    def lower(self, state: TrainState, batch: PyTree) -> jax.stages.Lowered:
        with jax.set_mesh(self._mesh):
            return self._jitted_step.lower(state, self._place(batch))

    def evaluate(self, state: TrainState, batch: PyTree) -> tuple[jax.Array, jax.Array]:
        """The summed loss of `batch` without dropout, and the number of its terms."""
        with jax.set_mesh(self._mesh):
            return self._jitted_evaluate(state.params, self._place(batch))

    def model(self, state: TrainState) -> Any:
        """A model that holds the parameters of `state`."""
        return nnx.merge(self._graph, self._as_variables(state.params))

    def _as_variables(self, params: PyTree) -> nnx.State[Any, Any]:
        return trees.rebuild(self._variables, trees.by_path(params))

    def _plan(self) -> tuple[bool, TrainState]:
        """Whether gradients are scattered, and the abstract state."""

        def like(x: Any, spec: P | None = None, dtype: Any = None) -> jax.ShapeDtypeStruct:
            if spec is None:
                spec = x.sharding.spec if x.sharding else P()
            sharding = NamedSharding(self._mesh, spec)
            return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype, sharding=sharding)

        params = _params(self._model)
        params = jax.tree.map(like, params, trees.rebuild(params, self._specs))
        options = self._gradient_options
        dtypes = result_dtypes(
            self._variables, options["accumulate_dtype"], options["reduce_dtype"]
        )
        grads = jax.tree.map(lambda x, t: like(x, dtype=t), params, trees.rebuild(params, dtypes))
        with jax.set_mesh(self._mesh):
            optimizer = jax.tree.map(like, jax.eval_shape(self._tx.init, params))
            update.check_safeguards(params, optimizer)
            scatter, optimizer = update.rehearse(self._tx, grads, optimizer, params)
        step: Any = jax.ShapeDtypeStruct((), jnp.int32)
        return scatter, jax.tree.map(like, TrainState(step, params, optimizer))

    def _place(self, batch: PyTree) -> PyTree:
        check_batch(batch, self._microbatches, self._mesh.shape[DATA])
        return jax.device_put(batch, NamedSharding(self._mesh, P(DATA)))

    def _step(self, state: TrainState, batch: PyTree) -> tuple[TrainState, StepMetrics]:
        scale = update.loss_scale(state.optimizer)
        grad_specs = update.gradient_specs(state.params, scatter=self._scatter)
        param_specs = trees.rebuild(state.params, self._specs)
        key = jax.random.fold_in(jax.random.key(self._seed), state.step)
        loss, grads = jax.shard_map(
            self._gradients,
            in_specs=(param_specs, P(DATA), P(), P()),
            out_specs=(P(), grad_specs),
            check_vma=False,
        )(state.params, batch, key, scale)
        done = update.apply(self._tx, grads, state.optimizer, state.params, loss)
        metrics = StepMetrics(loss, done.grad_norm, scale, done.skipped)
        return TrainState(state.step + 1, done.params, done.optimizer), metrics

    def _gradients(
        self, params: PyTree, batch: PyTree, key: jax.Array, scale: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Runs on each device."""
        values, variables = trees.by_path(params), self._as_variables(params)
        weights = trees.variables_by_path(variables)

        def loss_fn(primals: PyTree, microbatch: tuple[PyTree, jax.Array]) -> jax.Array:
            leaves = {
                path: Routed(values[path], primal) if isinstance(weights[path], Weight) else primal
                for path, primal in trees.by_path(primals).items()
            }
            model = nnx.merge(self._graph, trees.rebuild(variables, leaves))
            return model.loss(microbatch[0], sample_keys(key, microbatch[1]))

        rows = len(jax.tree.leaves(batch)[0])
        samples = lax.axis_index(DATA) * rows + jnp.arange(rows)
        model = nnx.merge(self._graph, variables)
        loss, grads = value_and_grad(
            loss_fn,
            data_axis=DATA,
            scatter=self._scatter,
            param_specs=trees.rebuild(params, self._specs),
            count_fn=lambda microbatch: model.count(microbatch[0]),
            **self._gradient_options,
        )(variables, (batch, samples), loss_scale=scale)
        return loss, trees.rebuild(params, trees.by_path(grads))

    def _evaluate(self, params: PyTree, batch: PyTree) -> tuple[jax.Array, jax.Array]:
        in_specs = (trees.rebuild(params, self._specs), P(DATA))

        @functools.partial(jax.shard_map, in_specs=in_specs, out_specs=P(), check_vma=False)
        def on_device(params: PyTree, batch: PyTree) -> tuple[jax.Array, jax.Array]:
            model = nnx.merge(self._graph, self._as_variables(params))
            losses, counts = lax.map(
                lambda microbatch: (widen(model.loss(microbatch, None)), model.count(microbatch)),
                split_batch(batch, self._microbatches),
            )
            return lax.psum((losses.sum(), counts.sum()), DATA)

        return on_device(params, batch)


def _params(model: nnx.Module) -> PyTree:
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def _spec(path: trees.Path, variable: nnx.Variable[Any], mesh: Mesh) -> P:
    dim = variable.tensor_dim if isinstance(variable, Weight) and mesh.shape[TENSOR] > 1 else None
    if dim is not None:
        check_divides(variable.shape[dim], mesh.shape[TENSOR], f"The weight {trees.name(path)}")
    return tensor_spec(dim)
