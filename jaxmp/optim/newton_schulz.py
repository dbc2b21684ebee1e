"""Orthogonalizes whole matrices approximately, by the Newton-Schulz iteration that Muon uses.

Each iteration maps every singular value `s` of X to `a s + b s^3 + c s^5`, in three matmuls:

    A = X X^T        X <- (a I + b A + c A^2) X

On a GPU, JAX by default rounds the operands of an fp32 matmul to TF32's 11 significant bits. fp16
has those 11 bits too, and tensor cores multiply it twice as fast. Its range is enough, because X
is scaled in fp32 to singular values of at most 1 first. The sums are in fp32 either way.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxmp.optim.hyperparams import check_count
from jaxmp.policy import FLOAT_DTYPES, read_dtype
from jaxmp_kernels import backend

type Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]
type Coefficients = Sequence[float] | Sequence[Sequence[float]] | str

STANDARD = (3.4445, -4.7750, 2.0315)  # Jordan et al., 2024
_DION = (  # Ahn et al., 2025
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_NAMED: dict[str, Coefficients] = {"standard": STANDARD, "dion": _DION}
_OPTAX_FLOOR = 1e-8  # Optax's "aol" and "schatten" have this in place of `eps`.


@dataclasses.dataclass(frozen=True)
class NewtonSchulz:
    """Holds the `(a, b, c)` of each iteration. A `dtype` of None follows JAX's matmul precision.

    `repeats` is for a number of steps that is traced: there is one `(a, b, c)`, in a loop.
    """

    coefficients: tuple[tuple[float, ...], ...]
    preconditioning: Preconditioning
    adaptive: bool
    dtype: jnp.dtype | None
    repeats: bool

    @functools.partial(jax.jit, static_argnums=0)
    def __call__(self, matrices: jax.Array, eps: jax.typing.ArrayLike, steps: Any) -> jax.Array:
        """Takes wide fp32 matrices, in the shape (parameters, matrices in each, rows, columns).

        The result is in the dtype of the matmuls, unless it is `adaptive`.
        """
        x = self._precondition(matrices, eps).astype(self.dtype or _default_dtype(matrices))
        if self.repeats:
            x = jax.lax.fori_loop(0, steps, lambda _, x: self._iterate(x), x)
        else:
            x = self._iterate(x)
        if self.adaptive:
            x = x.astype(jnp.float32)
            return (matrices * x).sum((1, 2, 3), keepdims=True) * x
        return x

    def _iterate(self, x: jax.Array) -> jax.Array:
        identity = jnp.eye(x.shape[-2], dtype=jnp.float32)
        for a, b, c in self.coefficients:
            gram = x @ x.mT
            square = (gram @ gram).astype(jnp.float32)
            x = (a * identity + b * gram.astype(jnp.float32) + c * square).astype(x.dtype) @ x
        return x

    def _precondition(self, x: jax.Array, eps: Any) -> jax.Array:
        """Scales each matrix so that no singular value exceeds 1."""
        if self.preconditioning in ("frobenius", "spectral"):
            order: Any = "fro" if self.preconditioning == "frobenius" else 2
            norm = jnp.linalg.matrix_norm(x, ord=order, keepdims=True) + eps
            return x / jnp.where(norm == 0, 1, norm)  # Matrices of zeros fill up a batch.
        gram = x @ x.mT
        if self.preconditioning == "aol":
            bound = jnp.abs(gram).sum(-1, keepdims=True)
        else:
            bound = jnp.linalg.matrix_norm(gram, keepdims=True)
        return x * jax.lax.rsqrt(jnp.maximum(bound, _OPTAX_FLOOR))


def read_arguments(
    coefficients: Coefficients,
    steps: int,
    preconditioning: Preconditioning,
    adaptive: bool,
    dtype: DTypeLike | None,
) -> NewtonSchulz:
    """Checks the arguments of `muon` that describe the iteration."""
    if not (is_array := isinstance(steps, jax.Array)):  # `optax.inject_hyperparams` makes it one.
        check_count("ns_steps", steps)
    if preconditioning not in (choices := get_args(Preconditioning.__value__)):
        raise ValueError(f"Unknown preconditioning {preconditioning!r}. Use one of {choices}.")
    given = _NAMED.get(coefficients, ()) if isinstance(coefficients, str) else coefficients
    rows = np.asarray(given, float)
    if rows.ndim not in (1, 2) or rows.shape[-1] != 3 or not np.isfinite(rows).all():
        raise ValueError(
            f'ns_coeffs must be three numbers, three for each iteration, "standard" or "dion", '
            f"not {coefficients!r}."
        )
    repeats = is_array and rows.ndim == 1
    rows = np.tile(rows, (1 if repeats else steps, 1)) if rows.ndim == 1 else rows
    return NewtonSchulz(
        tuple(map(tuple, rows.tolist())),
        preconditioning,
        bool(adaptive),
        None if dtype is None else read_dtype(dtype, "ns_dtype", FLOAT_DTYPES),
        repeats,
    )


def _default_dtype(x: jax.Array) -> DTypeLike:
    is_gpu = backend.target(x).capability is not None
    is_default = jax.config.jax_default_matmul_precision in (None, "default")
    return jnp.float16 if is_gpu and is_default else jnp.float32
