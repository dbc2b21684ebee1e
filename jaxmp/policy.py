"""Dtype policies, and the precision recipes: Apex AMP's opt levels, and FP8."""

import dataclasses
import warnings
from typing import Any, Literal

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
    "fp8": ("bf16", "bf16"),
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

    With `matmul="fp8"`, a `jaxmp.nn.Linear` rounds the operands of its three matmuls to FP8. What
    it takes, returns and stores keeps the dtypes above. The heads and adapters that jaxmp builds,
    and `Embedding.logits`, do not use FP8.

    >>> Policy.from_name("bf16-O1").compute_dtype
    dtype(bfloat16)
    """

    param_dtype: DTypeLike = jnp.float32
    compute_dtype: DTypeLike = jnp.float32
    grad_dtype: DTypeLike = jnp.float32
    matmul: Literal["fp8"] | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self) if field.name != "matmul"):
            object.__setattr__(self, name, float_dtype(getattr(self, name), name))
        if self.matmul not in ("fp8", None):
            raise ValueError(
                f'matmul cannot be {self.matmul!r}. Use "fp8", or None for the compute dtype.'
            )

    @classmethod
    def from_name(cls, name: str, *, grad_dtype: DTypeLike = jnp.float32) -> "Policy":
        """Returns the recipe fp32, bf16-O1, bf16-O2, fp16-O1, fp16-O2 or fp8, in any letter case.

        O1 computes in 16 bits from fp32 parameters. O2 also stores the parameters in 16 bits.
        fp8 is bf16-O2 with FP8 matmuls.
        """
        for recipe, (param_dtype, compute_dtype) in RECIPES.items():
            if recipe.lower() == str(name).lower():
                matmul: Any = "fp8" if recipe == "fp8" else None
                return cls(param_dtype, compute_dtype, grad_dtype, matmul=matmul)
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
        as they are. Flax's layers have no FP8, so an FP8 policy warns of them.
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
        if self.matmul and (paths := _flax_matmuls(model)):
            warnings.warn(
                f"Only the linear layers of jaxmp.nn multiply in FP8. Flax's stay in "
                f"{self.compute_dtype}: {', '.join(paths[:3])}{', ...' * (len(paths) > 3)}.",
                stacklevel=2,
            )
        return model


def _flax_matmuls(model: Any) -> list[str]:
    from flax import nnx

    kinds = nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose
    found = ((path, x) for path, x in nnx.iter_graph(model) if isinstance(x, kinds))
    return [".".join(map(str, path)) or type(x).__name__ for path, x in found]


def is_frozen(node: object) -> bool:
    """Returns whether `node` is a `jaxmp.peft.Frozen` variable, without importing that class."""
    return getattr(type(node), "is_frozen", False) is True


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
