"""The compiled part of Adam's step: take each device's shards, judge, step, and gather."""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxmp.optim import clipping, shards, updates
from jaxmp.optim import moment_storage as forms
from jaxmp.optim.layout import Layout
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, Implementation, adam_step
from jaxmp_kernels.remainder import Gradient
from jaxmp_kernels.scaled import is_scaled


@dataclasses.dataclass(frozen=True)
class AdamProgram:
    """All of a step that is fixed when it is compiled."""

    layout: Layout
    rule: AdamRule
    scalars_of: tuple[int, ...]
    """For each leaf, which of the step's `scalars` it takes."""
    may_skip: bool
    implementation: Implementation

    @functools.partial(jax.jit, static_argnums=0)
    def run(
        self,
        leaves: list[AdamLeaf],
        grads: list[Gradient],
        scalars: list[AdamScalars],
        limits: clipping.Limits,
    ) -> list[Any]:
        """The new leaves and the verdict, from whole arrays."""
        layout, specs = self.layout, []
        for leaf, place in zip(leaves, layout.leaves, strict=True):
            mu, nu = (forms.spec(is_scaled(x), place) for x in (leaf.mu, leaf.nu))
            specs.append(AdamLeaf(place.param_spec, mu, nu, place.state_spec, place.state_spec))  # type: ignore[arg-type]
        params = [leaf.param for leaf in leaves]
        verdict = clipping.judge_ahead(layout, params, grads, limits, self.may_skip)
        in_specs = (specs, layout.state_specs, P(), P(), P())
        step = layout.per_group(self._on_device, in_specs, (specs, P()))
        return step(leaves, grads, scalars, limits, verdict)

    def _on_device(
        self,
        group: slice,
        leaves: list[AdamLeaf],
        grads: list[Gradient],
        scalars: list[AdamScalars],
        limits: clipping.Limits,
        verdict: clipping.Verdict | None,
    ) -> tuple[list[AdamLeaf], clipping.Verdict]:
        places, scalars_of = self.layout.leaves[group], self.scalars_of[group]
        grads = list(map(shards.gradient_shard, grads, (leaf.param for leaf in leaves), places))
        before = [
            forms.widen_cut(leaf, place)._replace(param=shards.take(leaf.param, place))
            for leaf, place in zip(leaves, places, strict=True)
        ]
        # If nothing depends on the norm, the step measures it in its own pass.
        if self.may_skip or limits.clip_norm is not None:
            verdict = verdict or clipping.judge(grads, places, limits, self.may_skip)
            scalars = [
                s._replace(grad_scale=verdict.grad_scale, skip=verdict.skip) for s in scalars
            ]

        batches = defaultdict(list)
        for i, place in enumerate(places):
            batches[scalars_of[i], place.state_axes].append(i)
        after, squares = list(before), []
        for (which, axes), members in batches.items():
            stepped, square = adam_step(
                [before[i] for i in members],
                [grads[i] for i in members],
                scalars[which],
                self.rule,
                sum_squares=verdict is None,
                implementation=self.implementation,
            )
            squares += [] if square is None else [(axes, square)]
            for i, leaf in zip(members, stepped, strict=True):
                if self.rule.fp32_deltas and leaf.remainder is not None:
                    remainder = updates.reachable_remainder(
                        before[i].param, leaf.param, leaf.remainder
                    )
                    leaf = leaf._replace(remainder=remainder)
                leaf = forms.narrow_cut(leaf, leaves[i], places[i], scalars[which])
                after[i] = leaf._replace(param=shards.gather(leaf.param, places[i]))
        if verdict is None:
            norm = jnp.sqrt(shards.sum_over_mesh(squares, jnp.float32(0)))
            verdict = clipping.Verdict(norm, jnp.float32(1), jnp.bool(False))
        return after, verdict
