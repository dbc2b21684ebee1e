"""Gradient sinks: how a bf16 weight gets an fp32 gradient.

A matmul computes its weight gradient in fp32, and Megatron adds that to `param.main_grad`. But JAX
gives a gradient the dtype of its argument, so that of a bf16 weight would be rounded to bf16. A
layer's `custom_vjp` therefore takes each weight as two arguments:

    forward(x, value, sink)  = x @ value                 the sink is never read
    backward(dy)             = dx, None, x.T @ dy        the sink gets the gradient, in its dtype

The training step differentiates with respect to sinks of zeros, which take no memory because
nothing reads them. Under a plain `jax.grad` the value is its own sink.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jaxmp.mesh import DATA, TENSOR, mark_varying, varying_axes
from jaxmp.optim.layout import named_sharding, restrict, sharded_over
from jaxmp.policy import float_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithSink:
    """A Weight holds this in place of its array while the training step differentiates it."""

    value: jax.Array
    sink: jax.Array


class LayerVariable(nnx.Variable[Any]):
    """The layers of `jaxmp.nn` compute with its subclasses, `Weight` and `Frozen`."""

    is_frozen: ClassVar[bool] = False
    """Policies and optimizers read this, because they do not import Flax."""

    def __init__(
        self,
        value: Any,
        *,
        grad_dtype: DTypeLike = jnp.float32,
        tensor_dim: int | None = None,
        **metadata: Any,
    ) -> None:
        if tensor_dim is not None:
            tensor_dim = normalize_axis_index(tensor_dim, jnp.ndim(value), "tensor_dim")
        grad_dtype = float_dtype(grad_dtype, "grad_dtype")
        super().__init__(value, grad_dtype=grad_dtype, tensor_dim=tensor_dim, **metadata)

    def operands(self, beside: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """Returns the value and the sink, typed as varying over the same axes as `beside`."""
        raw = self.get_raw_value()
        value, sink = (raw.value, raw.sink) if isinstance(raw, WithSink) else (raw, raw)
        value, sink = _gathered(value), _gathered(sink)
        axes = () if beside is None else varying_axes(beside)
        value = mark_varying(value, axes)
        if self.is_frozen:
            value = lax.stop_gradient(value)
            return value, value
        sink = mark_varying(sink, axes)
        return _first_order(value, sink), sink

    def read(self, dtype: Any, beside: jax.Array | None = None) -> jax.Array:
        """Returns the value in `dtype`. Its gradient goes straight to the sink, unrounded."""
        value, sink = self.operands(beside)
        return _read(jnp.dtype(dtype), sink.dtype, value, sink)


class Weight(LayerVariable, nnx.Param[Any]):
    """This is the `nnx.Param` of `jaxmp.nn`. Use its value through `read(dtype)`.

    Its gradient is computed in `grad_dtype`, and the tensor axis shards dimension `tensor_dim`.
    """

    def get_value(self, **options: Any) -> Any:
        raw = self.get_raw_value()
        if not isinstance(raw, WithSink):
            return super().get_value(**options)
        return self.read(raw.value.dtype)[options.get("index", ...)]


class Frozen(LayerVariable):
    """A frozen weight gets no gradient and no optimizer state, so it is not an `nnx.Param`.

    `peft.apply` freezes the base model's weights, and `nnx.state(model, Frozen)` selects them.
    """

    is_frozen = True


def sink_dtype(weight: Weight) -> jnp.dtype:
    """Returns a dtype that holds the weight's gradient as its layer computed it."""
    dtype = weight.get_raw_value().dtype
    return dtype if weight.grad_dtype == dtype else jnp.dtype(jnp.float32)


def tensor_spec(tensor_dim: int | None) -> P:
    return P() if tensor_dim is None else P(*[None] * tensor_dim, TENSOR)


def _gathered(x: Any) -> jax.Array:
    """Gathers a weight that an Explicit data axis shards, as ZeRO-3 leaves it outside the step."""
    sharding = named_sharding(x)
    if sharding is None or not sharded_over(jax.typeof(x), DATA):
        return jnp.asarray(x) if isinstance(x, np.ndarray) else x
    others = set(sharding.mesh.axis_names) - {DATA}
    return jax.reshard(x, sharding.update(spec=restrict(sharding.spec, others)))


@jax.custom_vjp
def _first_order(value: jax.Array, sink: jax.Array) -> jax.Array:
    """Returns `value`, and refuses a gradient for it, which only a second derivative sends."""
    return value


def _refuse_a_gradient(_: None, grad: Any) -> tuple[None, None]:
    if not isinstance(grad, SymbolicZero):
        raise TypeError(
            "The layers of jaxmp.nn have no second derivative with respect to their weights, which "
            "a gradient penalty or a Hessian needs. Use Flax's own layers for that part."
        )
    return None, None


# The forward rule drops the sink, which a checkpointed block would save as an array of zeros.
_first_order.defvjp(
    lambda value, _: (_first_order(value.value, value.value), None),
    _refuse_a_gradient,
    symbolic_zeros=True,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _read(dtype: jnp.dtype, sink_dtype: jnp.dtype, value: jax.Array, sink: jax.Array) -> jax.Array:
    return value.astype(dtype)


_read.defvjp(
    lambda dtype, _, value, sink: (value.astype(dtype), None),
    lambda _, sink_dtype, __, grad: (None, grad.astype(sink_dtype)),
)
