"""Runs the 1F1B schedule as one SPMD program that all pipeline ranks share.

Megatron gives each rank its own Python loop. Under `shard_map` all ranks run the same program, so
the schedule becomes data. A `lax.scan` steps through the ticks of `schedule.py`. In each, a rank
looks up its forward and its backward pass, and `lax.switch` runs that stage's branch, or nothing.
Residuals wait for their backward pass in the ring buffers of `stash.py`.

Collectives over the data and tensor axes are safe inside a branch, because all their ranks take the
same one. The `ppermute`s between stages stand outside the branches, where they cannot hang.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.engine.overlap import BackwardPass, GradBuffers
from jaxmp.engine.pipeline.schedule import IDLE, PassTable, one_forward_one_backward
from jaxmp.engine.pipeline.stash import Ring, Stash
from jaxmp.engine.prefetch import LocalParams, Prefetcher
from jaxmp.engine.segments import Pullback, Segment, zeros
from jaxmp.mesh import PIPELINE, manual_size
from jaxmp.parallel import accumulation
from jaxmp.parallel.accumulation import Accumulators, select
from jaxmp.policy import is_float
from jaxmp.utils.trees import KeyPath, PyTree


@dataclasses.dataclass(frozen=True)
class _Stage:
    """Stages that run the same functions on the same stacks are equal, and share a branch."""

    segments: tuple[Segment, ...]
    is_last: bool
    final: frozenset[KeyPath] = frozenset()

    @property
    def is_first(self) -> bool:
        return self.segments[0].is_first

    @property
    def stashed(self) -> tuple[Segment, ...]:
        """The loss runs at the start of the backward pass, so that the logits are never stashed."""
        return self.segments[:-1] if self.is_last else self.segments


class _Pass(NamedTuple):
    """Says what this rank runs in half a tick. Branch 0 does nothing."""

    branch: Any
    microbatch: Any
    slot: Any
    first_segment: Any


class Pipeline:
    """Takes all the model's `segments`, their abstract `outputs`, and each stage's blocks."""

    def __init__(
        self,
        segments: Sequence[Segment],
        outputs: Sequence[PyTree],
        stage_blocks: Sequence[range],
        params: LocalParams,
        batches: PyTree,
    ) -> None:
        _check_hidden_states(outputs[:-1])
        self._params, self._batches = params, batches
        self._zero_hidden, self._zero_loss = zeros(outputs[0]), zeros(outputs[-1])
        self._ranks, self._microbatches = manual_size(PIPELINE), accumulation.leading_size(batches)
        self._chunks = len(stage_blocks) // self._ranks
        self._schedule = one_forward_one_backward(self._ranks, self._chunks, self._microbatches)
        # Segment 0 is the embedding, so block n is segment n + 1.
        self._starts = [0, *(1 + blocks.start for blocks in stage_blocks[1:])]
        self._stages = [
            _Stage(tuple(segments[start:end]), is_last=end == len(segments))
            for start, end in itertools.pairwise([*self._starts, len(segments)])
        ]

    def evaluate(self) -> PyTree:
        """Returns the last segment's summed outputs on the last rank, and zeros on the others."""

        def forward(stage: _Stage, now: _Pass, hidden: PyTree, total: PyTree) -> Any:
            microbatch = select(self._batches, now.microbatch)
            x = None if stage.is_first else hidden
            prefetcher = Prefetcher(self._params, stage.segments)
            for index, segment in enumerate(stage.segments):
                x, params = prefetcher.next(x)
                x = segment.apply(params, x, microbatch, now.first_segment + index)
            return (hidden, jax.tree.map(jnp.add, total, x)) if stage.is_last else (x, total)

        stages, passes = self._look_up(self._schedule.forward, range(self._schedule.cooldown + 1))

        def tick(carry: Any, now: _Pass) -> Any:
            hidden, total = _switch(forward, stages, now, *carry)
            return (self._send(hidden, 1), total), None

        (_, total), _ = lax.scan(tick, (self._zero_hidden, self._zero_loss), passes)
        return total

    def differentiate(
        self, backward: BackwardPass, loss_grad: jax.Array
    ) -> tuple[Accumulators, jax.Array]:
        """Returns the gradients of `loss_grad * loss`, and this device's summed `loss`."""
        schedule = self._schedule

        def run_backward(stages: Any, now: _Pass, ring: Ring, hidden: PyTree, carry: Any) -> Any:
            run = functools.partial(self._backward, backward, loss_grad, ring, hidden)
            grad, buffers, loss = _switch(run, stages, now, *carry)
            return self._send(grad, -1), buffers, loss

        # An iteration runs one tick's backward pass and the next tick's forward pass. So the steady
        # loop has all the forward passes, and the cooldown, of fixed length, all the reductions.
        ticks = len(schedule.forward.stage)
        reduces = any(backward.final_paths(stage.segments) for stage in self._stages)
        steady_ticks = schedule.cooldown if reduces else ticks
        forward_stages, forwards = self._look_up(schedule.forward, range(steady_ticks + 1))
        backward_stages, backwards = self._look_up(schedule.backward, range(-1, steady_ticks))

        # `carry` is the hidden states' gradient, the parameters' gradients, and the summed loss.
        def steady(state: Any, now: tuple[_Pass, _Pass]) -> Any:
            hidden, ring, carry = state
            carry = run_backward(backward_stages, now[0], ring, hidden, carry)
            hidden = self._send(hidden, 1)
            hidden, ring = _switch(self._forward, forward_stages, now[1], hidden, ring)
            return (hidden, ring, carry), None

        ring: Ring = {}
        for stash in self._stashes.values():
            ring |= stash.empty(schedule.slots)
        buffers = GradBuffers(accumulation.zeros(backward.accumulator_shapes, backward.storage), {})
        start = self._zero_hidden, ring, (self._zero_hidden, buffers, self._zero_loss)
        (hidden, ring, (grad, buffers, loss)), _ = lax.scan(steady, start, (backwards, forwards))
        if reduces:
            cooldown = range(steady_ticks, ticks)
            stages, passes = self._look_up(schedule.backward, cooldown, backward)
            (_, buffers, loss), _ = lax.scan(
                lambda carry, now: (run_backward(stages, now, ring, hidden, carry), None),
                (grad, backward.buffers(buffers.accumulators), loss),
                passes,
            )
        return buffers.latest(), loss

    def _forward(self, stage: _Stage, now: _Pass, x: PyTree, ring: Ring) -> tuple[PyTree, Ring]:
        microbatch, x = select(self._batches, now.microbatch), None if stage.is_first else x
        prefetcher = Prefetcher(self._params, stage.stashed)
        for index, segment in enumerate(stage.stashed):
            x, params = prefetcher.next(x)
            x, pullback = segment.forward(params, x, microbatch, now.first_segment + index)
            ring = self._stashes[stage.segments].put(ring, now.slot, index, pullback)
        return x, ring

    def _backward(
        self,
        backward: BackwardPass,
        loss_grad: jax.Array,
        ring: Ring,
        hidden: PyTree,
        stage: _Stage,
        now: _Pass,
        grad: PyTree,
        buffers: GradBuffers,
        loss: jax.Array,
    ) -> tuple[PyTree, GradBuffers, jax.Array]:
        microbatch = select(self._batches, now.microbatch)
        prefetcher = Prefetcher(self._params, reversed(stage.segments))
        if stage.is_last:  # `hidden` is the output of its forward pass, from this same tick.
            index = now.first_segment + len(stage.stashed)
            hidden, params = prefetcher.next(hidden)
            new_loss, loss_pullback = stage.segments[-1].forward(params, hidden, microbatch, index)
            grad, loss = loss_grad, loss + new_loss

        def pullback_of(index: int, grad: PyTree) -> tuple[PyTree, Pullback]:
            if index == len(stage.stashed):
                return grad, loss_pullback
            segment, (grad, params) = stage.segments[index], prefetcher.next(grad)
            _, pullback = segment.forward(params, self._zero_input(segment), microbatch, 0)
            return grad, self._stashes[stage.segments].get(ring, now.slot, index, pullback)

        grad, buffers = backward.run(stage.segments, pullback_of, grad, buffers, stage.final)
        return self._zero_hidden if stage.is_first else grad, buffers, loss

    @functools.cached_property
    def _stashes(self) -> dict[tuple[Segment, ...], Stash]:
        microbatch, params, stashes = select(self._batches, 0), self._params.for_tracing, {}
        for stage in self._stages:
            inputs = list(map(self._zero_input, stage.stashed))
            stashes[stage.segments] = Stash(stage.stashed, params, inputs, microbatch)
        return stashes

    def _zero_input(self, segment: Segment) -> PyTree:
        return None if segment.is_first else self._zero_hidden

    def _look_up(
        self, table: PassTable, ticks: range, reducing: BackwardPass | None = None
    ) -> tuple[list[_Stage], _Pass]:
        """Returns the branches that `ticks` need, and this rank's pass in each tick.

        With `reducing`, the last microbatch gets branches that reduce their final gradients.
        """
        branches: dict[_Stage, int] = {}
        passes = np.zeros((len(_Pass._fields), len(ticks), self._ranks), np.int32)
        for row, rank in np.ndindex(len(ticks), self._ranks):
            at = ticks[row], rank
            if not 0 <= ticks[row] < len(table.stage) or (index := table.stage[at]) == IDLE:
                continue
            stage, microbatch = self._stages[index], table.microbatch[at]
            if reducing and microbatch == self._microbatches - 1:
                earlier_chunks = self._stages[rank : index : self._ranks]
                to_come = (segment for chunk in earlier_chunks for segment in chunk.segments)
                final = reducing.final_paths(stage.segments, to_come)
                stage = dataclasses.replace(stage, final=final)
            branch = branches.setdefault(stage, len(branches) + 1)
            passes[:, row, rank] = branch, microbatch, table.slot[at], self._starts[index]
        return list(branches), _Pass(*jnp.asarray(passes)[..., lax.axis_index(PIPELINE)])

    def _send(self, x: PyTree, distance: int) -> PyTree:
        """Sends `x` to a neighbouring rank. Only an interleaved pipeline wraps around."""
        pairs = [
            (rank, (rank + distance) % self._ranks)
            for rank in range(self._ranks)
            if self._chunks > 1 or 0 <= rank + distance < self._ranks
        ]
        return lax.ppermute(x, PIPELINE, pairs)


def _switch(run: Callable[..., Any], stages: Sequence[_Stage], now: _Pass, *carry: Any) -> Any:
    branches = [functools.partial(run, stage, now) for stage in stages]
    return lax.switch(now.branch, [lambda *carry: carry, *branches], *carry)


def _check_hidden_states(outputs: Sequence[PyTree]) -> None:
    first, *others = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", list(outputs))
    for index, other in enumerate(others):
        if other != first:
            raise ValueError(
                "In a pipeline every block must keep the hidden states' shapes and dtypes, but "
                f"block {index} turns {first} into {other}. Cast or reshape them back."
            )
    if not all(map(is_float, jax.tree.leaves(outputs[0]))):
        raise ValueError(
            f"A pipeline sends only floating-point arrays, but the hidden states are {first}. "
            "Take ids and masks from the batch, which run_block receives."
        )
