"""Computes the Adam step in one pass over each leaf, as Apex's FusedAdam does.

The step is bound by memory bandwidth, so each array is read and written once, in its storage
format, and all arithmetic is fp32 in registers. `AdamRule` states the step once: the Pallas kernel
calls it on tiles, and the XLA reference on entire arrays. The rule also controls which
multiplications a compiler may fuse with an addition. A fused multiply-add rounds differently and
compilers choose it by shape, so results would otherwise depend on how ZeRO shards a leaf.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp_kernels import backend, choices, gradient_norm, hardware, tiles, tiling
from jaxmp_kernels.bits import value_bits
from jaxmp_kernels.elementwise import map_in_place
from jaxmp_kernels.moments import read_moment, write_moment
from jaxmp_kernels.remainder import Gradient, join, split, widen
from jaxmp_kernels.scaled import BLOCK, Moment, values_of
from jaxmp_kernels.updates import NO_CHANGE, canonical_zero, reachable_remainder

KERNEL = hardware.Kernel("Adam", (9, 0), differentiable=True)
_NOT_IN_TILES = (
    f"needs, for fp16 and int8 moments, rows of a multiple of {BLOCK} elements and a multiple of "
    f"{tiling.TILE} in all"
)


class AdamLeaf(NamedTuple):
    """Holds one parameter and its optimizer state, with at most one of `remainder` and `master`."""

    param: jax.Array
    mu: Moment
    nu: Moment
    remainder: jax.Array | None = None
    master: jax.Array | None = None


class AdamScalars(NamedTuple):
    """Holds the numbers that may change from step to step without a new compilation.

    Attributes:
        one_minus_b1, one_minus_b2: are separate, so that the caller subtracts before rounding.
        mu_weight, grad_weight: give the update's numerator, which is `mu_weight * mu`, plus
            `grad_weight * grad` with Nesterov momentum.
        nu_weight: is the bias correction of `nu`.
        grad_scale: is the clipping factor divided by the loss scale.
        skip: leaves every array unchanged, bit for bit, unless it is zero.
        seed: is an integer below 2^24 for the stochastic rounding of 16- and 8-bit moments.
        inverse_norm, max_norm: multiply an `Unclipped` gradient in turn.
    """

    learning_rate: jax.typing.ArrayLike
    weight_decay: jax.typing.ArrayLike
    b1: jax.typing.ArrayLike
    b2: jax.typing.ArrayLike
    one_minus_b1: jax.typing.ArrayLike
    one_minus_b2: jax.typing.ArrayLike
    eps: jax.typing.ArrayLike
    eps_root: jax.typing.ArrayLike
    mu_weight: jax.typing.ArrayLike
    grad_weight: jax.typing.ArrayLike
    nu_weight: jax.typing.ArrayLike
    grad_scale: jax.typing.ArrayLike
    skip: jax.typing.ArrayLike
    seed: jax.typing.ArrayLike
    inverse_norm: jax.typing.ArrayLike = 1.0
    max_norm: jax.typing.ArrayLike = 1.0


class Unclipped(NamedTuple):
    """Holds a gradient that the rule is to clip, rounding as `optax.clip_by_global_norm` does."""

    values: jax.Array

    def clipped(self, s: AdamScalars) -> jax.Array:
        normalized = (widen(self.values) * s.inverse_norm).astype(self.values.dtype)
        return (widen(normalized) * s.max_norm).astype(self.values.dtype)


@dataclasses.dataclass(frozen=True)
class AdamRule:
    """Computes the elementwise Adam step. Its fields are static options.

    Attributes:
        as_updates: serves a caller that adds each change to the old parameter, as Optax does. An
            fp32 parameter is replaced by its change, and a 16-bit one by its new value.
        resets_stale: applies `reset_if_stale` to an fp32 copy before the step.
        approximate: saves the instructions that settle the last bit, which compact moments lose.
        skips: applies the scalar `skip`. Without it the caller must, except to the parameter
            under `as_updates`.
    """

    nesterov: bool = False
    decoupled: bool = True
    as_updates: bool = False
    resets_stale: bool = False
    approximate: bool = False
    skips: bool = True

    def __call__(
        self,
        leaf: AdamLeaf,
        gradient: Gradient | Unclipped,
        scalars: Sequence[jax.Array],
        tile: tiles.Tile,
    ) -> tuple[AdamLeaf, jax.Array]:
        """Returns the new leaf, and the squares of the gradient after `grad_scale`.

        The result of each multiplication that feeds an addition passes through `unfused`, an
        identity with which the CPU prevents a fused multiply-add.
        """
        unfused = functools.partial(_unfused_on_cpu, tile)
        s = AdamScalars(*scalars)
        if isinstance(gradient, Unclipped):
            gradient = gradient.clipped(s)

        def rounded(product: jax.typing.ArrayLike) -> jax.Array:
            if self.approximate:  # Fusing with a -0.0 that no compiler can foresee costs nothing.
                return jnp.add(product, s.eps * NO_CHANGE)
            return _rounded(product)

        weight = read_master(leaf.param, leaf.remainder, leaf.master)
        if self.resets_stale and leaf.master is not None:
            weight = reset_if_stale(leaf.param, leaf.master)
        grad = widen(gradient) * s.grad_scale
        squares = grad * grad
        if not self.decoupled:
            grad = unfused(rounded(grad)) + unfused(s.weight_decay * weight)
        mu = read_moment(leaf.mu, tile.blocks, signed=True)
        nu = read_moment(leaf.nu, tile.blocks, signed=False)
        mu = unfused(s.b1 * mu) + unfused(rounded(s.one_minus_b1 * grad))
        nu = unfused(s.b2 * nu) + unfused(rounded(s.one_minus_b2 * (grad * grad)))
        numerator = mu * s.mu_weight
        if self.nesterov:
            numerator = unfused(numerator) + unfused(rounded(grad * s.grad_weight))
        denominator = jnp.sqrt(unfused(nu * s.nu_weight) + s.eps_root) + s.eps
        if self.approximate:  # Pallas has no approximate division.
            root = lax.rsqrt(denominator)
            direction = unfused(numerator * root * root)
        else:
            direction = numerator / denominator
        if self.decoupled:
            decay = s.weight_decay * weight
            direction = direction + unfused(rounded(decay) if self.approximate else decay)

        def unless_skipped(before: Any, after: jax.Array) -> jax.Array:
            return _select(jnp.not_equal(s.skip, 0), before, after)

        # The update is rounded first, so that the sum below equals that of optax.apply_updates.
        delta = unfused(_rounded(direction * (0.0 - s.learning_rate)))
        if self.skips or (self.as_updates and leaf.param.dtype == jnp.float32):
            delta = unless_skipped(NO_CHANGE, delta)
        param, remainder, master = write_master(
            weight + delta, leaf.param, leaf.remainder, leaf.master
        )
        # The kernel for compact moments is short of instructions, and this only settles the sign of
        # a weight under 2^-126: any other weight that is out of reach has no remainder anyway.
        if self.as_updates and remainder is not None and not self.approximate:
            remainder = reachable_remainder(leaf.param, param, remainder)
        moments = (
            write_moment(x, values_of(old).dtype, tile.blocks, tile.indices, s.seed, signed=sign)
            for x, old, sign in ((mu, leaf.mu, True), (nu, leaf.nu, False))
        )
        new = AdamLeaf(param, next(moments), next(moments), remainder, master)
        if self.skips:
            new = jax.tree.map(unless_skipped, leaf, new)
        if self.as_updates:
            is_fp32 = param.dtype == jnp.float32
            new = new._replace(param=delta if is_fp32 else unless_skipped(leaf.param, param))
        return new, squares


def _select(skip: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
    if after.dtype == jnp.int8:  # Mosaic has only bitwise operations on bytes.
        return after ^ ((after ^ before) & jnp.where(skip, -1, 0).astype(jnp.int8))
    return jnp.where(skip, before, after)


def _rounded(product: jax.typing.ArrayLike) -> jax.Array:
    """Keeps `product` out of a fused multiply-add.

    In `a * b + c * d` a compiler may fuse either multiplication, depending on the array's shape.
    """
    return canonical_zero(product)


def _unfused_on_cpu(tile: tiles.Tile, product: Any) -> jax.Array:
    """Keeps `product` out of a CPU's fused multiply-add, for which `_rounded` is not enough.

    With AVX-512, LLVM removes a select of -0.0, and fuses even a single multiplication only for
    some shapes. It keeps a select of NaN.
    """

    def on_cpu(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(x), jnp.nan, x)

    if isinstance(tile, tiles.ArrayTile):
        return lax.platform_dependent(product, cpu=on_cpu, default=lambda x: x)
    return on_cpu(product) if backend.mode().interpret else product


def unfused_product(a: jax.typing.ArrayLike, b: jax.Array) -> jax.Array:
    """Returns `a * b` for XLA, rounded by itself whatever is added to it and whatever its shape."""
    return _unfused_on_cpu(tiles.ArrayTile(b), _rounded(a * b))


def read_master(
    param: jax.Array, remainder: jax.Array | None, master: jax.Array | None
) -> jax.Array:
    """Returns the fp32 master weight, from whichever storage format holds it."""
    if remainder is not None:
        return join(param, remainder)
    return param.astype(jnp.float32) if master is None else master


def write_master(
    weight: jax.Array, param: jax.Array, remainder: jax.Array | None, master: jax.Array | None
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """Returns fp32 `weight` in the storage format that `param`, `remainder` and `master` have."""
    if remainder is not None:
        return *split(weight), None
    if master is None:
        return weight.astype(param.dtype), None, None
    # Rounding as `split` does gives the same bf16 weights with fp32 masters as with remainders.
    rounded = split(weight).high if param.dtype == jnp.bfloat16 else weight.astype(param.dtype)
    return rounded, None, weight


def reset_if_stale(param: jax.Array, master: jax.Array) -> jax.Array:
    """Returns the fp32 copy `master`, reset to `param` wherever it no longer rounds to that.

    Optax lets a wrapper such as `optax.lookahead` move the parameters, and a stale copy would move
    them back. A remainder is relative to its parameter, and so follows it without help.
    """
    rounded, _, _ = write_master(master, param, None, master)
    # The bits are compared, since XLA may leave out a rounding whose result it widens again.
    return jnp.where(value_bits(rounded) == value_bits(param), master, param.astype(jnp.float32))


def adam_step(
    leaves: Sequence[AdamLeaf],
    gradients: Sequence[Gradient],
    scalars: AdamScalars,
    rule: AdamRule = AdamRule(),
    *,
    sum_squares: bool = False,
    implementation: backend.Implementation = None,
    slower: str | None = None,
    unclipped: Sequence[jax.Array | None] | None = None,
) -> tuple[list[AdamLeaf], jax.Array | None]:
    """Steps every leaf. Under a jit that donates the leaves, no array is copied.

    Returns the new leaves and, if `sum_squares`, the squared norm of the scaled gradients, which
    the kernel takes in the same pass. XLA steps any leaf with block-scaled moments that the
    kernel's tiles do not cover, as when its rows end in an incomplete block.

    `slower` says why XLA is the faster choice here, and counts only if `implementation` is None.
    Where `unclipped` has a gradient as it was before clipping, the kernel for compact moments reads
    and clips that, so that XLA need not write out the clipped one.
    """
    packed = jnp.stack([jnp.asarray(x).astype(jnp.float32) for x in scalars])
    static = rule, sum_squares
    arrays = list(leaves), list(gradients), list(unclipped or [None] * len(leaves)), packed
    reason = slower if implementation is None else None
    return backend.dispatch(KERNEL, implementation, _pallas, _reference, static, arrays, reason)


def _pallas(
    rule: AdamRule,
    sums: bool,
    leaves: list[AdamLeaf],
    grads: list[Gradient],
    unclipped: list[Any],
    scalars: jax.Array,
) -> tuple[list[AdamLeaf], jax.Array | None]:
    compact = any(values_of(x).dtype != jnp.float32 for leaf in leaves for x in (leaf.mu, leaf.nu))
    tiled = [i for i, leaf in enumerate(leaves) if tiles.fits(leaf)]
    operands = [
        Unclipped(unclipped[i]) if compact and unclipped[i] is not None else grads[i] for i in tiled
    ]
    # Skipping by element keeps the old values in registers, and compact moments leave none spare.
    stepped, partial_sums = map_in_place(
        dataclasses.replace(rule, approximate=compact, skips=not compact),
        [leaves[i] for i in tiled],
        operands,
        scalars,
        sums=sums,
        approximate=compact,
        skip=AdamScalars._fields.index("skip") if compact else None,
        keep_first=rule.as_updates,
    )
    if rule.as_updates:  # The caller adds the updates next.
        params = _share_launches([leaf.param for leaf in stepped])
        stepped = [leaf._replace(param=x) for leaf, x in zip(stepped, params, strict=True)]
    results = dict(zip(tiled, stepped, strict=True))
    if others := [i for i in range(len(leaves)) if i not in results]:
        choices.note(KERNEL, _NOT_IN_TILES)
        stepped, squares = _reference(
            rule, sums, [leaves[i] for i in others], [grads[i] for i in others], [], scalars
        )
        results.update(zip(others, stepped, strict=True))
        if squares is not None:
            partial_sums.append(squares)
    total = gradient_norm.total(partial_sums) if sums else None
    return [results[i] for i in sorted(results)], total


def _share_launches(arrays: list[jax.Array]) -> list[jax.Array]:
    """Returns `arrays`, such that XLA's elementwise work on the small ones takes few launches.

    XLA merges fusions that share a vector operand, so each small array is made to depend on one.
    """
    true = lax.optimization_barrier(jnp.ones(2, bool))[0]
    return [jnp.where(true, x, 0) if x.size < tiling.SMALL else x for x in arrays]


def _reference(
    rule: AdamRule,
    sums: bool,
    leaves: list[AdamLeaf],
    grads: list[Gradient],
    unclipped: list[Any],
    scalars: jax.Array,
) -> tuple[list[AdamLeaf], jax.Array | None]:
    # XLA merges fusions that share a vector operand. That saves small leaves a launch each, but
    # slows large ones, which therefore get scalars that XLA can take apart.
    shared = lax.optimization_barrier(scalars)
    leaves = [
        _step_leaf(rule, leaf, grad, shared if leaf.param.size < tiling.SMALL else scalars)
        for leaf, grad in zip(leaves, grads, strict=True)
    ]
    if not sums:
        return leaves, None
    return leaves, gradient_norm.sum_squares(grads, AdamScalars(*scalars).grad_scale)


@functools.partial(jax.jit, static_argnums=0)
def _step_leaf(rule: AdamRule, leaf: AdamLeaf, grad: Gradient, scalars: jax.Array) -> AdamLeaf:
    return rule(leaf, grad, list(scalars), tiles.ArrayTile(leaf.param))[0]
