"""The compiled part of Adam's step: take the ZeRO shards, unscale and clip, update, all-gather.

The update rule itself is `jaxmp_kernels.adam_step`, a pure function of one device's shards.
"""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.optim import clipping, shards
from jaxmp.optim.clipping import ClipResult, ClipSettings
from jaxmp.optim.layout import Layout
from jaxmp.optim.moment_storage import decode_split_blocks, encode_split_blocks, moment_spec
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, Implementation, ScaledArray, adam_step
from jaxmp_kernels.remainder import Gradient
from jaxmp_kernels.scaled import is_scaled

_XLA_FUSES = "is slower for an update with an fp32 moment than XLA, which fuses with apply_updates"


@dataclasses.dataclass(frozen=True)
class AdamProgram:
    """Holds a step's static arguments. Leaf `i` uses `scalars[scalars_of[i]]`."""

    layout: Layout
    rule: AdamRule
    scalars_of: tuple[int, ...]
    may_skip: bool
    implementation: Implementation

    @functools.partial(jax.jit, static_argnums=0)
    def run(
        self,
        leaves: list[AdamLeaf],
        grads: list[Gradient],
        unclipped: list[Any],
        scalars: list[AdamScalars],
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
        scalars: list[AdamScalars],
        settings: ClipSettings,
        clip: ClipResult | None,
    ) -> tuple[list[AdamLeaf], ClipResult]:
        layouts, scalars_of = self.layout.leaves[bucket], self.scalars_of[bucket]
        grads = list(map(shards.gradient_shard, grads, (leaf.param for leaf in leaves), layouts))
        unclipped = [
            None if x is None else shards.gradient_shard(x, leaf.param, layout)
            for x, leaf, layout in zip(unclipped, leaves, layouts, strict=True)
        ]
        local = [
            decode_split_blocks(leaf, layout)._replace(param=shards.take(leaf.param, layout))
            for leaf, layout in zip(leaves, layouts, strict=True)
        ]
        # Only clipping and skipping need the norm first. Without them, Adam's own pass sums it.
        if self.may_skip or settings.clip_norm is not None:
            clip = clip or clipping.unscale_and_clip(grads, layouts, settings, self.may_skip)
            scalars = [s._replace(grad_scale=clip.grad_scale, skip=clip.found_inf) for s in scalars]

        slower = _XLA_FUSES if self.rule.as_updates and all(map(_xla_is_fast, leaves)) else None

        # Leaves with the same hyperparameters and mesh axes share one call of the update rule.
        calls = defaultdict(list)
        for i, layout in enumerate(layouts):
            calls[scalars_of[i], layout.state_axes].append(i)
        new, squares = list(local), []
        for (which, axes), indices in calls.items():
            stepped, square = adam_step(
                [local[i] for i in indices],
                [grads[i] for i in indices],
                scalars[which],
                self.rule,
                sum_squares=clip is None,
                implementation=self.implementation,
                slower=slower,
                unclipped=[unclipped[i] for i in indices],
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


def _xla_is_fast(leaf: AdamLeaf) -> bool:
    """Returns whether XLA steps `leaf` near the memory bandwidth.

    It then beats the kernel in an Optax chain, where `apply_updates` takes a pass of its own after
    a kernel. It does not with scaled moments, or with two that it must round to bf16.
    """
    dtypes = [x.dtype for x in (leaf.mu, leaf.nu) if not isinstance(x, ScaledArray)]
    return len(dtypes) == 2 and jnp.float32 in dtypes
