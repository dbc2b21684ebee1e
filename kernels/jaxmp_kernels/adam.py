"""The Adam step in one pass over each leaf. All arithmetic is fp32, whatever is stored."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp_kernels import backend, choices, gradient_norm, hardware, tiles, tiling
from jaxmp_kernels.elementwise import map_in_place
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.remainder import Gradient, join, split, widen
from jaxmp_kernels.scaled import BLOCK, Moment, values_of

KERNEL = hardware.Kernel("Adam", (9, 0), shared_memory=hardware.RESERVED_SHARED_MEMORY)
_NO_CHANGE = np.float32(-0.0)  # Unlike +0.0, adding it keeps the sign of a zero.
_NOT_IN_TILES = (
    f"needs, for fp16 and int8 moments, rows of a multiple of {BLOCK} elements and a multiple of "
    f"{tiling.TILE} in all"
)


class AdamLeaf(NamedTuple):
    """What a step rewrites: arrays of one shape, with at most one of `remainder` and `master`."""

    param: jax.Array
    mu: Moment
    nu: Moment
    remainder: jax.Array | None = None
    master: jax.Array | None = None

    @property
    def is_exact(self) -> bool:
        return values_of(self.mu).dtype == values_of(self.nu).dtype == jnp.float32


class AdamScalars(NamedTuple):
    """The numbers that may change from step to step without compiling again."""

    learning_rate: jax.typing.ArrayLike
    weight_decay: jax.typing.ArrayLike
    b1: jax.typing.ArrayLike
    b2: jax.typing.ArrayLike
    one_minus_b1: jax.typing.ArrayLike
    """Apart from `b1`, so that the caller can subtract before rounding to fp32."""
    one_minus_b2: jax.typing.ArrayLike
    eps: jax.typing.ArrayLike
    eps_root: jax.typing.ArrayLike
    mu_weight: jax.typing.ArrayLike
    """The step's numerator is `mu_weight * mu`, plus `grad_weight * grad` with Nesterov."""
    grad_weight: jax.typing.ArrayLike
    nu_weight: jax.typing.ArrayLike
    """The bias correction of `nu`."""
    grad_scale: jax.typing.ArrayLike
    """The clip factor over the loss scale."""
    skip: jax.typing.ArrayLike
    """If not zero, every array keeps its bits."""
    seed: jax.typing.ArrayLike
    """A whole number below 2^24 that picks the rounding of compact moments."""


@dataclasses.dataclass(frozen=True)
class AdamRule:
    """The elementwise step. The kernel calls it on tiles and the reference on whole arrays."""

    nesterov: bool = False
    decoupled: bool = True
    fp32_deltas: bool = False
    """Replace an fp32 parameter by its change, which is what Optax calls an update."""
    approximate: bool = False
    """Spare the instructions that settle the last bit, which compact moments would lose anyway."""
    skips: bool = True
    """If false, the caller sees to `skip`."""

    def __call__(
        self,
        leaf: AdamLeaf,
        gradient: Gradient,
        scalars: Sequence[jax.Array],
        tile: tiles.Tile,
        term: Callable[..., jax.Array] = lambda product: product,
    ) -> tuple[AdamLeaf, jax.Array]:
        """Returns the new leaf, and the squares of the gradient after `grad_scale`.

        Every product that is added to something passes through `term`, which keeps its value.
        """
        s, rounded = AdamScalars(*scalars), (lambda x: x) if self.approximate else _rounded
        weight = read_master(leaf.param, leaf.remainder, leaf.master)
        grad = widen(gradient) * s.grad_scale
        squares = grad * grad
        if not self.decoupled:
            grad = term(rounded(grad)) + term(s.weight_decay * weight)
        mu = read_moment(leaf.mu, tile.blocks, signed=True)
        nu = read_moment(leaf.nu, tile.blocks, signed=False)
        mu = term(s.b1 * mu) + term(rounded(s.one_minus_b1 * grad))
        nu = term(s.b2 * nu) + term(rounded(s.one_minus_b2 * (grad * grad)))
        numerator = mu * s.mu_weight
        if self.nesterov:
            numerator = term(numerator) + term(rounded(grad * s.grad_weight))
        denominator = jnp.sqrt(term(nu * s.nu_weight) + s.eps_root) + s.eps
        if self.approximate:  # Pallas has no approximate division.
            root = lax.rsqrt(denominator)
            direction = numerator * root * root
        else:
            direction = numerator / denominator
        if self.decoupled:
            direction = direction + term(s.weight_decay * weight)

        def unless_skipped(before: Any, after: jax.Array) -> jax.Array:
            return _choose(jnp.not_equal(s.skip, 0), before, after) if self.skips else after

        # Rounded, so that the sum below equals that of optax.apply_updates.
        delta = unless_skipped(_NO_CHANGE, term(_rounded(direction * (0.0 - s.learning_rate))))
        param, remainder, master = write_master(
            weight + delta, leaf.param, leaf.remainder, leaf.master
        )
        moments = (
            write_moment(x, values_of(old).dtype, tile.blocks, tile.positions, s.seed, signed=sign)
            for x, old, sign in ((mu, leaf.mu, True), (nu, leaf.nu, False))
        )
        new = AdamLeaf(param, next(moments), next(moments), remainder, master)
        new = jax.tree.map(unless_skipped, leaf, new)
        if self.fp32_deltas and leaf.param.dtype == jnp.float32:
            new = new._replace(param=delta)
        return new, squares


def _choose(skip: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
    if after.dtype == jnp.int8:  # Mosaic has only bitwise operations on bytes.
        return after ^ ((after ^ before) & jnp.where(skip, -1, 0).astype(jnp.int8))
    return jnp.where(skip, before, after)


def _rounded(product: jax.typing.ArrayLike) -> jax.Array:
    """Keeps `product` out of a fused multiply-add.

    Of two products in a sum, a compiler fuses either, by the array's shape. The result would then
    depend on the mesh.
    """
    return jnp.where(product == 0, _NO_CHANGE, product)


def _unfused_on_cpu(product: jax.Array) -> jax.Array:
    """Keeps `product` out of a CPU's fused multiply-add, for which `_rounded` is not enough.

    With AVX-512, LLVM sees through a choice of -0.0, and fuses even a lone product only for some
    shapes. It does not see through a choice of NaN.
    """
    return lax.platform_dependent(
        product, cpu=lambda x: jnp.where(jnp.isnan(x), jnp.nan, x), default=lambda x: x
    )


def read_master(
    param: jax.Array, remainder: jax.Array | None, master: jax.Array | None
) -> jax.Array:
    """The fp32 weight, from whichever form holds it."""
    if remainder is not None:
        return join(param, remainder)
    return param.astype(jnp.float32) if master is None else master


def write_master(
    weight: jax.Array, param: jax.Array, remainder: jax.Array | None, master: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Puts fp32 `weight` into the form that `param`, `remainder` and `master` have."""
    if remainder is not None:
        return *split(weight), None
    if master is None:
        return weight.astype(param.dtype), None, None
    # Rounding as `split` does lets full masters and remainders see the same gradients.
    rounded = split(weight).high if param.dtype == jnp.bfloat16 else weight.astype(param.dtype)
    return rounded, None, weight


def adam_step(
    leaves: Sequence[AdamLeaf],
    gradients: Sequence[Gradient],
    scalars: AdamScalars,
    rule: AdamRule = AdamRule(),
    *,
    sum_squares: bool = False,
    implementation: backend.Implementation = None,
) -> tuple[list[AdamLeaf], jax.Array | None]:
    """Steps every leaf. Under a jit that donates the leaves, no array is copied.

    Returns the new leaves and, if `sum_squares`, the squared norm of the scaled gradients, which
    the kernel takes in the same pass. A scaled leaf that the kernel's tiles do not cover, as when
    its rows end in part of a block, takes the reference.
    """
    packed = jnp.stack([jnp.asarray(x).astype(jnp.float32) for x in scalars])
    return backend.dispatch(
        KERNEL,
        implementation,
        functools.partial(_adam_pallas, rule, sum_squares),
        functools.partial(_adam_reference, rule, sum_squares),
        list(leaves),
        list(gradients),
        packed,
    )


def _adam_pallas(
    rule: AdamRule, measure: bool, leaves: list[AdamLeaf], grads: list[Gradient], scalars: jax.Array
) -> tuple[list[AdamLeaf], jax.Array | None]:
    compact = not all(leaf.is_exact for leaf in leaves)
    # Choosing by element would hold the old values in registers, which compact moments lack.
    by_tile = compact and not rule.fp32_deltas
    own = [i for i, leaf in enumerate(leaves) if tiles.fits(leaf)]
    stepped, partial_sums = map_in_place(
        dataclasses.replace(rule, approximate=compact, skips=not by_tile),
        [leaves[i] for i in own],
        [grads[i] for i in own],
        scalars,
        sums=measure,
        approximate=compact,
        skip=AdamScalars._fields.index("skip") if by_tile else None,
    )
    results = dict(zip(own, stepped, strict=True))
    if others := [i for i in range(len(leaves)) if i not in results]:
        choices.note(KERNEL, _NOT_IN_TILES)
        stepped, squares = _adam_reference(
            rule, measure, [leaves[i] for i in others], [grads[i] for i in others], scalars
        )
        results.update(zip(others, stepped, strict=True))
        partial_sums += [] if squares is None else [squares]
    total = gradient_norm.total(partial_sums) if measure else None
    return [results[i] for i in sorted(results)], total


def _adam_reference(
    rule: AdamRule, measure: bool, leaves: list[AdamLeaf], grads: list[Gradient], scalars: jax.Array
) -> tuple[list[AdamLeaf], jax.Array | None]:
    # XLA merges fusions that share a vector operand. That saves small leaves a launch each, but
    # slows large ones, which therefore get scalars that XLA can take apart.
    shared = lax.optimization_barrier(scalars)
    leaves = [
        _step_leaf(rule, leaf, grad, shared if leaf.param.size < tiling.SMALL else scalars)
        for leaf, grad in zip(leaves, grads, strict=True)
    ]
    if not measure:
        return leaves, None
    return leaves, gradient_norm.sum_squares(grads, AdamScalars(*scalars).grad_scale)


@functools.partial(jax.jit, static_argnums=0)
def _step_leaf(rule: AdamRule, leaf: AdamLeaf, grad: Gradient, scalars: jax.Array) -> AdamLeaf:
    return rule(leaf, grad, list(scalars), tiles.Whole(leaf.param), _unfused_on_cpu)[0]
