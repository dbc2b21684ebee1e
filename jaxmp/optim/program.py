"""The compiled part of a step: take the ZeRO shards, unscale and clip, update, all-gather.

Each leaf is updated by a `Rule`, such as Adam's or Muon's, which sees only one device's shards.
All rules share one gradient norm, one loss scale and one decision to skip the step.
"""

import dataclasses
import functools
from collections import defaultdict
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.optim import clipping, shards
from jaxmp.optim.clipping import ClipResult, ClipSettings
from jaxmp.optim.layout import Layout, LeafLayout
from jaxmp.optim.moment_storage import decode_split_blocks, encode_split_blocks, moment_spec
from jaxmp_kernels import AdamLeaf
from jaxmp_kernels.remainder import Gradient
from jaxmp_kernels.scaled import is_scaled


class Shard(NamedTuple):
    """Holds a device's part of one parameter. `unclipped` is from `traced_clipping`, or None."""

    leaf: AdamLeaf
    gradient: Gradient
    unclipped: Any
    layout: LeafLayout


class Rule(Protocol):
    """Updates shards. It must be hashable, since it is a static argument of the program."""

    def __call__(
        self, parts: list[Shard], scalars: Any, *, sum_squares: bool
    ) -> tuple[list[AdamLeaf], jax.Array | None]:
        """Returns the new leaves and, if `sum_squares`, the gradient shards' squared norm.

        `scalars` is a named tuple with at least `grad_scale`, `skip` and `seed`.
        """


@dataclasses.dataclass(frozen=True)
class StepProgram:
    """Holds a step's static arguments. Leaf `i` uses entry `rule_of[i]` of `rules` and scalars."""

    layout: Layout
    rules: tuple[Rule, ...]
    rule_of: tuple[int, ...]
    may_skip: bool

    @functools.partial(jax.jit, static_argnums=0)
    def run(
        self,
        leaves: list[AdamLeaf],
        grads: list[Gradient],
        unclipped: list[Any],
        scalars: list[Any],
        settings: ClipSettings,
    ) -> list[Any]:
        """Takes global arrays, and returns the new leaves and the `ClipResult`."""
        specs = []
        for leaf, layout in zip(leaves, self.layout.leaves, strict=True):
            mu, nu = (moment_spec(is_scaled(x), layout) for x in (leaf.mu, leaf.nu))
            specs.append(AdamLeaf(layout.param_spec, mu, nu, layout.state_spec, layout.state_spec))  # type: ignore[arg-type]
        params = [leaf.param for leaf in leaves]
        clip = clipping.across_buckets(self.layout, params, grads, settings, self.may_skip)
        in_specs = (specs, self.layout.state_specs, self.layout.state_specs, P(), P(), P())
        step = self.layout.per_bucket(self._on_device, in_specs, (specs, P()))
        return step(leaves, grads, unclipped, scalars, settings, clip)

    def _on_device(
        self,
        bucket: slice,
        leaves: list[AdamLeaf],
        grads: list[Gradient],
        unclipped: list[Any],
        scalars: list[Any],
        settings: ClipSettings,
        clip: ClipResult | None,
    ) -> tuple[list[AdamLeaf], ClipResult]:
        layouts, rule_of = self.layout.leaves[bucket], self.rule_of[bucket]
        parts = list(map(_take, leaves, grads, unclipped, layouts))
        # Only clipping and skipping need the norm first. Without them, a rule's own pass sums it.
        if self.may_skip or settings.clip_norm is not None:
            grads = [part.gradient for part in parts]
            clip = clip or clipping.unscale_and_clip(grads, layouts, settings, self.may_skip)
            scalars = [s._replace(grad_scale=clip.grad_scale, skip=clip.found_inf) for s in scalars]

        # Leaves with the same hyperparameters and mesh axes share one call of their rule.
        calls = defaultdict(list)
        for i, layout in enumerate(layouts):
            calls[rule_of[i], layout.state_axes].append(i)
        new, squares = list(leaves), []
        for (which, axes), indices in calls.items():
            stepped, square = self.rules[which](
                [parts[i] for i in indices], scalars[which], sum_squares=clip is None
            )
            if square is not None:
                squares.append((axes, square))
            for i, leaf in zip(indices, stepped, strict=True):
                leaf = encode_split_blocks(leaf, leaves[i], layouts[i], scalars[which])
                new[i] = leaf._replace(param=shards.gather(leaf.param, layouts[i]))
        if clip is None:
            norm = jnp.sqrt(shards.sum_over_mesh(squares, jnp.float32(0)))
            clip = ClipResult(norm, jnp.float32(1), jnp.bool(False))
        return new, clip


def _take(leaf: AdamLeaf, gradient: Gradient, unclipped: Any, layout: LeafLayout) -> Shard:
    return Shard(
        decode_split_blocks(leaf, layout)._replace(param=shards.take(leaf.param, layout)),
        shards.gradient_shard(gradient, leaf.param, layout),
        None if unclipped is None else shards.gradient_shard(unclipped, leaf.param, layout),
        layout,
    )
