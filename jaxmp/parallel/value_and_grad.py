"""`value_and_grad` over microbatches and data-parallel devices, for any loss function."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import mark_varying
from jaxmp.optim import arguments
from jaxmp.optim import layout as layouts
from jaxmp.optim.hyperparams import check_count
from jaxmp.optim.layout import Axes, AxisNames, as_axes
from jaxmp.parallel import accumulation, reducer
from jaxmp.parallel.accumulation import Accumulators, Arrays
from jaxmp.parallel.data_parallel import run_data_parallel
from jaxmp.parallel.gather_on_use import gather_on_use
from jaxmp.parallel.reducer import ReduceSpec
from jaxmp.parallel.sharded import Sharded
from jaxmp.parallel.weight import Weight, sink_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import Implementation, SplitArray, split
from jaxmp_kernels.backend import check_implementation
from jaxmp_kernels.remainder import Gradient, widen

_BUCKET_BYTES = 128 * 2**20
"""All gradients are reduced at once, so unlimited buckets could be a second copy of them all."""
_BUCKET_LEAVES = 32
"""With 1,000 arrays in one bucket, XLA takes twice as long to compile the program."""


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    data_axis: AxisNames = None,
    param_specs: PyTree = None,
    arg_specs: PyTree = None,
    scatter: bool | None = None,
    accumulate_dtype: Any = None,
    reduce_dtype: Any = None,
    count_fn: Callable[[PyTree], jax.typing.ArrayLike] | None = None,
    average: bool = True,
    has_aux: bool = False,
    implementation: Implementation = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Works as `jax.value_and_grad` does, on a batch split over devices and microbatches.

    Returns `f(params, batch, *args, loss_scale=None) -> (loss, grads)`, to be called under
    `jax.jit` or inside a `shard_map`. Each device accumulates its microbatches' gradients with no
    communication, and one reduction follows. The gradients come multiplied by `loss_scale`, as
    `jaxmp.adamw` expects them; the loss does not.

    A parameter that `data_axis` shards, as in FSDP, stays sharded. It is gathered where `loss_fn`
    uses it, and its gradient is reduce-scattered in each microbatch. Sharded `args` stay so too.

    >>> f = value_and_grad(lambda w, x: (w * x).mean(), microbatches=2)
    >>> print(*f(jnp.bfloat16(2), jnp.float32([1, 2, 3, 4])))
    5.0 2.5

    Args:
        loss_fn: `loss_fn(params, microbatch, *args)` gives the microbatch's mean loss. With a
            `data_axis`, arrays on the mesh must reach it through `args`, not through a closure.
        microbatches: each device splits its shard of `batch` into this many.
        data_axis: the mesh axis, or axes, over which the batch's first dimension is sharded.
        param_specs: the parameters' PartitionSpecs, which only Auto axes need.
        arg_specs: the same for `args`, as a tuple with an entry for each, or `P()` for all.
        scatter: shard the gradients as `adamw(shard_axis=data_axis)` shards its state. If false,
            they are sharded as the parameters are. The default is true, except inside a
            `shard_map`, where other Optax transformations would mistake a shard for the array.
        accumulate_dtype: float32, bfloat16, float16, or "remainder" for a bf16 + int16 pair that
            sums as float32 does. The default is the Policy's `grad_dtype`, or else float32.
        reduce_dtype: the dtype that is sent and returned; by default that of the accumulation.
            Both dtypes may be set per leaf, with a prefix tree or a function of the parameters.
        count_fn: counts what a microbatch's loss sums over, such as its unmasked tokens. `loss_fn`
            then returns the sum, and the result is the mean over the whole batch's tokens.
        average: if false, the microbatches' losses and gradients are summed.
        has_aux: `loss_fn` returns `(loss, aux)`, and so does `f`, with `aux` averaged.
        implementation: "pallas", "xla" or None, for "remainder" accumulation.
    """
    check_count("microbatches", microbatches)
    if count_fn is not None and not average:
        raise ValueError("count_fn says what to average over. Leave it out with average=False.")
    check_implementation(implementation)
    axes = as_axes(data_axis)

    def differentiate(
        params: PyTree, batch: PyTree, *args: Any, loss_scale: jax.typing.ArrayLike | None = None
    ) -> tuple[Any, PyTree]:
        leaves, shardings = arguments.trainable(params), None
        if param_specs is not None:
            shardings = trees.per_leaf(param_specs, params, leaves, "param_specs")
        is_local = set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)
        scatters = not is_local if scatter is None else scatter
        layout = layouts.plan(leaves, axes, shardings, setting="data_axis", shard_state=scatters)
        devices = math.prod(layout.mesh.shape[axis] for axis in axes)
        fix = "Pass anything else as a further argument."
        accumulation.check_batch(batch, microbatches, 1 if is_local else devices, fix)
        if is_local:
            _check_local_inputs(layout, axes, batch, microbatches)
        dtypes = reducer.gradient_dtypes(params, leaves, accumulate_dtype, reduce_dtype)
        specs = {p: ReduceSpec(*dtypes[p], x) for p, x in zip(leaves, layout.leaves, strict=True)}
        mean_over = microbatches * devices if average and count_fn is None else 1
        seen = _seen_dtypes(params, leaves)

        def loss_of(trained: Arrays, microbatch: PyTree, rest: PyTree) -> tuple[jax.Array, Any]:
            whole = trees.rebuild(params, trees.by_path(rest["params"]) | trained)
            result = loss_fn(whole, microbatch, *rest["args"])
            loss, aux = result if has_aux else (result, None)
            _check_outputs(loss, aux)
            return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (loss, aux))

        local = _LocalGradients(
            loss_of, count_fn, microbatches, mean_over, axes, specs, seen, implementation
        )
        # With nothing to send and no dtype asked for, a "remainder" pair is returned as it is.
        asked = trees.per_leaf(reduce_dtype, params, leaves, "reduce_dtype")
        sent = [path for path in leaves if axes or asked[path] is not None]

        def reduce(accumulators: list[Gradient]) -> list[Gradient]:
            grads = dict(zip(specs, accumulators, strict=True))
            for some in itertools.batched(sent, _BUCKET_LEAVES):
                grads |= reducer.reduce({p: grads[p] for p in some}, specs, axes, _BUCKET_BYTES)
            return [_multiply(x, local.divisor / mean_over) for x in grads.values()]

        scale = jnp.asarray(1 if loss_scale is None else loss_scale, jnp.float32)
        untrained = {path: x for path, x in trees.by_path(params).items() if path not in leaves}
        rest = {"params": trees.rebuild(params, untrained), "args": args}
        inputs = leaves, batch, rest, scale
        if is_local:
            outputs, accumulators = local(*inputs)
            grads = reduce(accumulators)
        else:
            given = _given_specs(param_specs, arg_specs, params, untrained, args)
            outputs, grads = run_data_parallel(local, reduce, layout, axes, inputs, given)
        by_path = {path: x for path, x in untrained.items() if not jnp.size(x)}
        by_path.update(zip(leaves, grads, strict=True))
        return outputs if has_aux else outputs[0], trees.rebuild(params, by_path)

    return differentiate


@dataclasses.dataclass(frozen=True)
class _LocalGradients:
    """Runs one device's microbatches. The loss is divided by `mean_over` and the token count."""

    loss_fn: Callable[..., Any]
    count_fn: Callable[[PyTree], jax.typing.ArrayLike] | None
    microbatches: int
    mean_over: int
    axes: Axes
    specs: dict[KeyPath, ReduceSpec]
    seen_dtypes: dict[KeyPath, jnp.dtype]
    implementation: Implementation

    @property
    def divisor(self) -> int:
        """Rounds `mean_over` up to a power of two, by which 16-bit gradients divide exactly.

        Dividing before the sum keeps fp16 from overflowing. The rest is corrected afterwards.
        """
        return 2 ** int(self.mean_over - 1).bit_length()

    def __call__(
        self, trained: Arrays, batch: PyTree, rest: PyTree, scale: jax.Array
    ) -> tuple[tuple[jax.Array, PyTree], list[Gradient]]:
        """Returns the global (loss, aux), and this device's partial gradients.

        Where `trained` holds a shard, its gradient is already summed over the axes that cut it.
        """
        storage = {path: spec.storage for path, spec in self.specs.items()}
        # Unless they are typed as varying, autodiff sums over the devices in every microbatch.
        primals = {path: mark_varying(trained[path], self.axes) for path in storage}
        batches = accumulation.split_batch(batch, self.microbatches)
        count = jnp.float32(1)
        if self.count_fn is not None:
            count = self._psum(jnp.asarray(jax.vmap(self.count_fn)(batches), jnp.float32).sum(0))
            count = jnp.where(count == 0, 1, count)

        splitting = {axis for axis in self.axes if lax.axis_size(axis) > 1}
        sharded = [p for p, spec in self.specs.items() if splitting & set(spec.layout.param_axes)]

        def scaled_loss(sinks: Arrays, microbatch: PyTree) -> tuple[jax.Array, Any]:
            weights: dict[KeyPath, Any] = dict(sinks)
            for path in sharded:
                spec, dtype = self.specs[path].layout.param_spec, self.seen_dtypes[path]
                weights[path] = Sharded.of(primals[path], spec, sink=sinks[path], dtype=dtype)
            loss, aux = gather_on_use(self.loss_fn)(weights, microbatch, rest)
            return loss * (scale / (count * self.divisor)), (loss, aux)

        def add_microbatch(accumulators: Accumulators, microbatch: PyTree) -> Any:
            sinks = {path: x.astype(self.seen_dtypes[path]) for path, x in primals.items()}
            sinks |= {p: jnp.zeros_like(primals[p], self.specs[p].dtype) for p in sharded}
            grads, outputs = jax.grad(scaled_loss, has_aux=True)(sinks, microbatch)
            return accumulation.add(accumulators, grads, storage, self.implementation), outputs

        grads, (loss, aux) = accumulation.accumulate(add_microbatch, primals, storage, batches)
        all_microbatches = self.microbatches * lax.axis_size(self.axes)
        aux = jax.tree.map(lambda x: self._psum(x) / all_microbatches, aux)
        return (self._psum(loss) / (count * self.mean_over), aux), [grads[p] for p in storage]

    def _psum(self, x: jax.Array) -> jax.Array:
        return lax.psum(mark_varying(x, self.axes), self.axes)


def _given_specs(
    param_specs: PyTree, arg_specs: PyTree, params: PyTree, untrained: Arrays, args: Any
) -> dict[KeyPath, Any]:
    """Returns the specs that were given for untrained parameters and for further arguments."""
    given: dict[KeyPath, Any] = {}
    if param_specs is not None:
        tree = param_specs(params) if trees.is_function(param_specs) else param_specs
        entries = trees.by_path(tree, lambda node: node is None)
        covered = [p for p in untrained if any(p[:n] in entries for n in range(len(p) + 1))]
        specs = trees.per_leaf(tree, params, covered, "param_specs")
        given |= {("params", *path): spec for path, spec in specs.items()}
    if arg_specs is not None:
        arrays = [p for p, x in trees.by_path(args, lambda _: False).items() if hasattr(x, "dtype")]
        specs = trees.per_leaf(arg_specs, args, arrays, "arg_specs")
        given |= {("args", *path): spec for path, spec in specs.items()}
    return given


def _seen_dtypes(params: PyTree, trained: Arrays) -> dict[KeyPath, jnp.dtype]:
    """Returns the dtype in which `loss_fn` gets each parameter.

    A Weight is widened to be its own gradient sink. The layer casts it back, and XLA drops both.
    The training step's `WithSink` would not do here: `loss_fn` may use the tree's leaves directly,
    as a weight penalty does, and would find a value that gets no gradient.
    """
    variables = trees.variables_by_path(params)
    return {
        path: sink_dtype(variables[path]) if isinstance(variables.get(path), Weight) else x.dtype
        for path, x in trained.items()
    }


def _multiply(gradient: Gradient, factor: float) -> Gradient:
    if factor == 1:
        return gradient
    result = widen(gradient) * factor
    return split(result) if isinstance(gradient, SplitArray) else result.astype(gradient.dtype)


def _check_local_inputs(layout: layouts.Layout, axes: Axes, batch: PyTree, count: int) -> None:
    for x in jax.tree.leaves(batch):
        if count > 1 and (axis := jax.typeof(x).sharding.spec[0]):
            raise ValueError(
                f"The batch is sharded over {axis!r}, so each device must split its own shard "
                f"into microbatches. Pass data_axis={axis!r}."
            )
    if any(set(leaf.param_axes) & set(axes) for leaf in layout.leaves):
        raise ValueError(
            f"Inside a shard_map, value_and_grad needs parameters that are replicated over {axes}. "
            "Pass them with no cast to varying, or call it outside the shard_map."
        )


def _check_outputs(loss: Any, aux: PyTree) -> None:
    if getattr(loss, "shape", None) != ():
        raise TypeError(
            "loss_fn must return one number, but returned the shape "
            f"{jax.tree.map(jnp.shape, loss)}. Take its mean, or set has_aux=True for a pair."
        )
    if any(jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(aux)):
        raise TypeError(
            "aux is averaged, so it cannot hold a random key. For dropout, put a key for each "
            "sample in the batch."
        )
