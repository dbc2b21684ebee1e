"""Dtype policies, and the five precision recipes that are named after Apex AMP's opt levels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

FLOAT_DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
RECIPES = {
    "fp32": ("fp32", "fp32"),
    "bf16-O1": ("fp32", "bf16"),
    "bf16-O2": ("bf16", "bf16"),
    "fp16-O1": ("fp32", "fp16"),
    "fp16-O2": ("fp16", "fp16"),
}


def float_dtype(value: Any, setting: str) -> jnp.dtype:
    return read_dtype(value, setting, FLOAT_DTYPES)


def read_dtype(value: Any, setting: str, choices: dict[str, Any]) -> jnp.dtype:
    """Returns the dtype among `choices` that `value` is or names. Errors mention `setting`."""
    try:
        dtype = jnp.dtype(choices.get(value, value))
    except TypeError:
        dtype = None
    if dtype is None or dtype not in choices.values():
        shown = value if dtype is None or value is None else dtype.name
        *others, last = (jnp.dtype(choice).name for choice in choices.values())
        raise ValueError(f"{setting} cannot be {shown!r}. Use {', '.join(others)} or {last}.")
    return dtype


@dataclasses.dataclass(frozen=True)
class Policy:
    """The dtypes in which a layer stores its parameters, computes, and returns their gradients.

    Each is float32, bfloat16 or float16, as a dtype or a name such as "bf16". Norm statistics,
    softmax and the loss are fp32 under every policy.

    >>> Policy.from_name("bf16-O1").compute_dtype
    dtype(bfloat16)
    """

    param_dtype: DTypeLike = jnp.float32
    compute_dtype: DTypeLike = jnp.float32
    grad_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, float_dtype(getattr(self, field.name), field.name))

    @classmethod
    def from_name(cls, name: str, *, grad_dtype: DTypeLike = jnp.float32) -> "Policy":
        """Returns the recipe fp32, bf16-O1, bf16-O2, fp16-O1 or fp16-O2, in any letter case.

        O1 computes in 16 bits from fp32 parameters. O2 also stores the parameters in 16 bits.
        """
        for recipe, (param_dtype, compute_dtype) in RECIPES.items():
            if recipe.lower() == str(name).lower():
                return cls(param_dtype, compute_dtype, grad_dtype)
        raise ValueError(f"Unknown precision {name!r}. Use one of {', '.join(RECIPES)}.")

    @property
    def needs_loss_scale(self) -> bool:
        """Is True if gradients pass through fp16, where small ones vanish unless scaled."""
        return jnp.float16 in (self.param_dtype, self.compute_dtype, self.grad_dtype)

    def cast_to_compute[T](self, tree: T) -> T:
        """Casts the floating-point arrays of `tree` to the compute dtype."""
        return jax.tree.map(lambda x: x.astype(self.compute_dtype) if is_float(x) else x, tree)

    def apply[M](self, model: M) -> M:
        """Puts an NNX model under this policy, in place, and returns it.

        Every floating-point `nnx.Param` and frozen weight is cast to the parameter dtype and
        marked with the gradient dtype. Modules that carry a Policy get this one, and Flax's own
        layers get their `dtype` and `param_dtype`. Other variables, such as batch statistics, stay
        as they are.
        """
        from flax import nnx  # Flax is slow to import, and the optimizer does not need it.

        if not isinstance(model, nnx.Module):
            raise TypeError(
                f"Policy.apply takes an nnx.Module, not a {type(model).__name__}. For a pytree of "
                "arrays, cast with jax.tree.map."
            )
        for _, node in nnx.iter_graph(model):
            if (isinstance(node, nnx.Param) or is_frozen(node)) and is_float(node.get_value()):
                value = node.get_value()
                abstract = isinstance(value, jax.ShapeDtypeStruct)
                dtype = self.param_dtype
                node.set_value(value.update(dtype=dtype) if abstract else value.astype(dtype))
                node.set_metadata(grad_dtype=self.grad_dtype)
            elif isinstance(node, nnx.Module):
                settings = {"dtype": self.compute_dtype, "param_dtype": self.param_dtype}
                if isinstance(vars(node).get("policy"), Policy):
                    settings["policy"] = self  # type: ignore[assignment]
                for name in settings.keys() & vars(node).keys():
                    setattr(node, name, settings[name])
        return model


def is_frozen(node: object) -> bool:
    """Returns whether `node` is a `jaxmp.peft.Frozen` variable, without importing that class."""
    return getattr(type(node), "is_frozen", False) is True


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
