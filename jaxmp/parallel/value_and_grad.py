"""`value_and_grad` over microbatches and data-parallel devices, for any model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.mesh import mark_varying
from jaxmp.optim import arguments
from jaxmp.optim import layout as layouts
from jaxmp.optim.layout import Axes, AxisNames, as_axes
from jaxmp.parallel import accumulation
from jaxmp.parallel.accumulation import Storage
from jaxmp.parallel.data_parallel import over_devices
from jaxmp.parallel.weight import Weight, sink_dtype
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import Implementation
from jaxmp_kernels.backend import check_implementation
from jaxmp_kernels.remainder import Gradient


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    microbatches: int = 1,
    data_axis: AxisNames = None,
    param_specs: PyTree = None,
    scatter: bool | None = None,
    accumulate_dtype: Any = None,
    reduce_dtype: Any = None,
    count_fn: Callable[[PyTree], jax.typing.ArrayLike] | None = None,
    average: bool = True,
    has_aux: bool = False,
    implementation: Implementation = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, for a batch that is divided among devices and microbatches.

    Returns `f(params, batch, *args, loss_scale=None) -> (loss, grads)`, to be called under
    `jax.jit` or inside a `shard_map`. Each device adds up the gradients of its microbatches with
    no communication, and then all reduce once. The gradients come multiplied by `loss_scale`, as
    `jaxmp.adamw` expects them; the loss does not.

    >>> f = value_and_grad(lambda w, x: (w * x).mean(), microbatches=2)
    >>> print(*f(jnp.bfloat16(2), jnp.float32([1, 2, 3, 4])))
    5.0 2.5

    Args:
        loss_fn: `loss_fn(params, microbatch, *args)` gives the microbatch's mean loss. With a
            `data_axis`, arrays on the mesh must reach it through `args`, not through a closure.
        microbatches: into how many parts each device divides its rows of `batch`.
        data_axis: the mesh axis, or axes, that the batch's first dimension is divided over.
        param_specs: the parameters' PartitionSpecs. Needed under Auto axes only.
        scatter: shard the gradients as `adamw(shard_axis=data_axis)` shards its state. If false,
            they are sharded as the parameters are. The default is true, except inside a
            `shard_map`, where other Optax transformations would take a shard for the whole.
        accumulate_dtype: float32, bfloat16, float16, or "remainder" for a bf16 + int16 pair that
            sums as float32 does. The default is a parameter's Policy's `grad_dtype`, or float32.
        reduce_dtype: the dtype that is sent and returned; by default that of the accumulation.
            Both dtypes may be set per leaf, with a prefix tree or a function of the parameters.
        count_fn: gives the number of terms in a microbatch, such as its unmasked tokens. `loss_fn`
            then returns their sum, and the result is the mean over all the batch's terms.
        average: if false, the microbatches' losses and gradients are summed.
        has_aux: `loss_fn` returns `(loss, aux)`, and so does `f`, with `aux` averaged.
        implementation: "pallas", "xla" or None, for "remainder" accumulation.
    """
    accumulation.check_microbatches(microbatches)
    if count_fn is not None and not average:
        raise ValueError("count_fn says what to average over. Leave it out with average=False.")
    check_implementation(implementation)
    axes = as_axes(data_axis)

    def differentiate(
        params: PyTree, batch: PyTree, *args: Any, loss_scale: jax.typing.ArrayLike | None = None
    ) -> tuple[Any, PyTree]:
        leaves = arguments.trainable(params)
        specs = param_specs
        specs = None if specs is None else trees.per_leaf(specs, params, leaves, "param_specs")
        inside = set(axes) <= set(jax.sharding.get_abstract_mesh().manual_axes)
        scatters = not inside if scatter is None else scatter
        layout = layouts.plan(leaves, axes, specs, setting="data_axis", shard_state=scatters)
        devices = math.prod(layout.mesh.shape[axis] for axis in axes)
        accumulation.check_batch(batch, microbatches, 1 if inside else devices)
        if inside and microbatches > 1:
            accumulation.check_unsharded(batch)
        if inside and any(set(leaf.param_axes) & set(axes) for leaf in layout.leaves):
            raise ValueError(
                f"Inside a shard_map, value_and_grad needs parameters that are the same on all of "
                f"{axes}. Pass them with no cast to varying, or call it outside the shard_map."
            )
        storage, sent = accumulation.read_dtypes(
            params, list(leaves), accumulate_dtype, reduce_dtype
        )
        # A power of two scales 16-bit gradients exactly; the rest follows the reduction.
        parts = microbatches * devices if average and count_fn is None else 1
        divisor = 2 ** (parts - 1).bit_length()
        job = _Job(
            loss_fn, count_fn, has_aux, microbatches, axes, list(leaves), storage, implementation
        )
        local = functools.partial(job.on_device, divisor, parts)
        scale = jnp.asarray(1 if loss_scale is None else loss_scale, jnp.float32)

        def reduce(totals: list[Gradient]) -> list[Gradient]:
            return [
                accumulation.reduce_gradient(total, dtype, axes, leaf, divisor / parts)
                for total, dtype, leaf in zip(totals, sent, layout.leaves, strict=True)
            ]

        if inside:
            outputs, totals = local(params, batch, args, scale)
            grads = reduce(totals)
        else:
            outputs, grads = over_devices(local, reduce, layout, axes, params, batch, args, scale)
        by_path = {path: x for path, x in trees.by_path(params).items() if not jnp.size(x)}
        by_path.update(zip(leaves, grads, strict=True))
        return outputs if has_aux else outputs[0], trees.rebuild(params, by_path)

    return differentiate


@dataclasses.dataclass(frozen=True)
class _Job:
    loss_fn: Callable[..., Any]
    count_fn: Callable[[PyTree], jax.typing.ArrayLike] | None
    has_aux: bool
    microbatches: int
    axes: Axes
    paths: list[KeyPath]
    storage: list[Storage]
    implementation: Implementation

    def on_device(
        self, divisor: int, parts: int, params: PyTree, batch: PyTree, args: Any, scale: jax.Array
    ) -> tuple[tuple[jax.Array, PyTree], list[Gradient]]:
        """The global (loss, aux), and this device's term of the gradient."""
        leaves, variables = trees.by_path(params), trees.variables_by_path(params)
        # Typed as varying, or autodiff would sum over the devices in every microbatch.
        primals = [mark_varying(jnp.asarray(leaves[path]), self.axes) for path in self.paths]
        batches = accumulation.split_batch(batch, self.microbatches)
        count = jnp.float32(1)
        if self.count_fn is not None:
            counts = jnp.asarray(jax.vmap(self.count_fn)(batches), jnp.float32)
            count = self._sum(counts)
            count = jnp.where(count == 0, 1, count)

        def scaled_loss(primals: list[jax.Array], microbatch: PyTree) -> tuple[jax.Array, Any]:
            tree = trees.rebuild(params, leaves | dict(zip(self.paths, primals, strict=True)))
            result = self.loss_fn(tree, microbatch, *args)
            loss, aux = result if self.has_aux else (result, None)
            if not hasattr(loss, "shape") or loss.shape != ():
                shape = jax.tree.map(jnp.shape, loss)
                raise TypeError(
                    f"loss_fn must return one number, but returned the shape {shape}. "
                    "Take its mean, or set has_aux=True for a pair."
                )
            loss = loss.astype(jnp.float32)
            return loss * (scale / (count * divisor)), (loss, aux)

        def differentiate(microbatch: PyTree) -> tuple[PyTree, list[jax.Array]]:
            widened = [
                _widen_weight(primal, variables.get(path))
                for path, primal in zip(self.paths, primals, strict=True)
            ]
            grads, outputs = jax.grad(scaled_loss, has_aux=True)(widened, microbatch)
            return outputs, grads

        (losses, auxes), totals = accumulation.sum_microbatches(
            differentiate, batches, primals, self.storage, self.implementation
        )
        pieces = self.microbatches * lax.axis_size(self.axes)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(auxes)):
            raise TypeError(
                "aux is averaged, so it cannot hold a random key. For dropout, put a key for each "
                "sample in the batch."
            )
        aux = jax.tree.map(lambda x: self._sum(x.astype(jnp.float32)) / pieces, auxes)
        return (self._sum(losses) / (count * parts), aux), totals

    def _sum(self, stacked: jax.Array) -> jax.Array:
        return lax.psum(mark_varying(stacked.sum(0), self.axes), self.axes)


def _widen_weight(primal: jax.Array, variable: Any) -> jax.Array:
    """Lets a layer of `jaxmp.nn` return its gradient in the dtype that it computed it in.

    The layer casts the value back, and XLA drops the two casts.
    """
    return primal.astype(sink_dtype(variable)) if isinstance(variable, Weight) else primal
