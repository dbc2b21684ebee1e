"""Runs a chain of parts over the pipeline axis, as one program that all ranks share.

Each tick of a loop has a forward and a backward pass, chosen by rank from the schedule's table.
Collectives over the other axes are safe within such a branch, since all their ranks take it. The
transfers between stages stand outside: within a branch they would hang.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.engine.overlap import Reducer, Totals, finished_by
from jaxmp.engine.pipeline.schedule import IDLE, Table, one_forward_one_backward
from jaxmp.engine.pipeline.stash import Ring, Stash
from jaxmp.engine.segments import Arrays, Call, zeros
from jaxmp.mesh import PIPELINE, manual_size
from jaxmp.policy import is_float
from jaxmp.utils.trees import KeyPath, PyTree


@dataclasses.dataclass(frozen=True)
class _Work:
    """A branch. Stages that do the same to the same arrays share one."""

    calls: tuple[Call, ...]
    is_last: bool
    finished: frozenset[KeyPath] = frozenset()

    @property
    def is_first(self) -> bool:
        return self.calls[0].makes_stream


class _Task(NamedTuple):
    """What this rank does in half a tick."""

    branch: Any
    """0 for nothing."""
    microbatch: Any
    slot: Any
    number: Any
    """Of the stage's first call."""


class Pipeline:
    """`calls` is the whole chain, `outputs` what each returns, and `layers` each stage's blocks."""

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: Sequence[PyTree],
        layers: Sequence[range],
        params: Arrays,
        batches: PyTree,
    ) -> None:
        _check_streams(outputs[:-1])
        self._params, self._batches = params, batches
        self._blank, self._nothing = zeros(outputs[0]), zeros(outputs[-1])
        self._ranks, self._microbatches = manual_size(PIPELINE), len(jax.tree.leaves(batches)[0])
        self._is_interleaved = len(layers) > self._ranks
        self._schedule = one_forward_one_backward(
            self._ranks, len(layers) // self._ranks, self._microbatches
        )
        starts = [0, *(1 + stage.start for stage in layers[1:])]
        ends = [*starts[1:], len(calls)]
        self._starts = np.array(starts, np.int32)
        self._stages = [
            _Work(tuple(calls[start:end]), end == len(calls))
            for start, end in zip(starts, ends, strict=True)
        ]

    def evaluate(self) -> PyTree:
        """The sum of the last part's results on the last rank, and zeros on the others."""

        def forward(work: _Work, task: _Task, stream: PyTree, total: PyTree) -> Any:
            microbatch, x = self._microbatch(task), None if work.is_first else stream
            for index, call in enumerate(work.calls):
                x = call.apply(self._params, x, microbatch, task.number + index)
            return (stream, jax.tree.map(jnp.add, total, x)) if work.is_last else (x, total)

        works, tasks = self._tasks(self._schedule.forward, range(self._schedule.cooldown + 1))

        def tick(carry: Any, task: _Task) -> Any:
            stream, total = _switch(forward, works, task, *carry)
            return (self._send(stream, 1), total), None

        return lax.scan(tick, (self._blank, self._nothing), tasks)[0][1]

    def differentiate(self, reducer: Reducer, loss_grad: jax.Array) -> tuple[jax.Array, Totals]:
        """This device's summed loss, and the gradients of `loss_grad` times it."""
        schedule = self._schedule
        stashes = {work.calls: self._stash(work) for work in self._stages}
        forward = functools.partial(self._forward, stashes)

        def backward(works: list[_Work], task: _Task, ring: Ring, stream: PyTree, rest: Any) -> Any:
            run = functools.partial(self._backward, stashes, reducer, loss_grad, ring, stream)
            grad, *others = _switch(run, works, task, *rest)
            return self._send(grad, -1), *others

        # A round is one tick's backward pass and the next one's forward pass. So the first loop
        # has every forward pass, and the second, of fixed length, every reduction.
        ticks = len(schedule.forward.stage)
        reduces = any(finished_by(work.calls) for work in self._stages)
        turn = schedule.cooldown if reduces else ticks
        forwards, forward_tasks = self._tasks(schedule.forward, range(turn + 1))
        backwards, backward_tasks = self._tasks(schedule.backward, range(-1, turn))

        def steady(carry: Any, tasks: tuple[_Task, _Task]) -> Any:
            stream, ring, rest = carry
            rest = backward(backwards, tasks[0], ring, stream, rest)
            return (*_switch(forward, forwards, tasks[1], self._send(stream, 1), ring), rest), None

        ring: Ring = {}
        for stash in stashes.values():
            ring |= stash.empty(schedule.slots)
        first = (self._blank, ring, (self._blank, reducer.zeros(), self._nothing))
        (stream, ring, (grad, totals, loss)), _ = lax.scan(
            steady, first, (backward_tasks, forward_tasks)
        )
        if reduces:
            works, tasks = self._tasks(schedule.backward, range(turn, ticks), finishing=True)
            (_, totals, loss), _ = lax.scan(
                lambda rest, task: (backward(works, task, ring, stream, rest), None),
                (grad, reducer.with_room_to_reduce(totals), loss),
                tasks,
            )
        return loss, totals

    def _forward(
        self, stashes: dict[Any, Stash], work: _Work, task: _Task, stream: PyTree, ring: Ring
    ) -> tuple[PyTree, Ring]:
        microbatch, stream = self._microbatch(task), None if work.is_first else stream
        for index, call in enumerate(_stashed(work)):
            stream, pullback = call.forward(self._params, stream, microbatch, task.number + index)
            ring = stashes[work.calls].put(ring, task.slot, index, pullback)
        return stream, ring

    def _backward(
        self,
        stashes: dict[Any, Stash],
        reducer: Reducer,
        loss_grad: jax.Array,
        ring: Ring,
        stream: PyTree,
        work: _Work,
        task: _Task,
        grad: PyTree,
        totals: Totals,
        loss: jax.Array,
    ) -> tuple[PyTree, Totals, jax.Array]:
        microbatch, stashed = self._microbatch(task), _stashed(work)
        pullbacks = []
        for index, (call, blank) in enumerate(zip(stashed, self._blanks(work), strict=True)):
            _, pullback = call.forward(self._params, blank, microbatch, 0)
            pullbacks.append(stashes[work.calls].get(ring, task.slot, index, pullback))
        if work.is_last:  # Its two passes fall in one tick, so the logits never enter the ring.
            number = task.number + len(stashed)
            term, pullback = work.calls[-1].forward(self._params, stream, microbatch, number)
            grad, loss, pullbacks = loss_grad, loss + term, [*pullbacks, pullback]
        grad, totals = reducer.backward(work.calls, pullbacks, grad, totals, work.finished)
        return self._blank if work.is_first else grad, totals, loss

    def _stash(self, work: _Work) -> Stash:
        microbatch = jax.tree.map(lambda x: x[0], self._batches)
        return Stash(_stashed(work), self._params, self._blanks(work), microbatch)

    def _blanks(self, work: _Work) -> list[PyTree]:
        """An input for each of the stashed calls."""
        return [None if call.makes_stream else self._blank for call in _stashed(work)]

    def _microbatch(self, task: _Task) -> PyTree:
        return jax.tree.map(lambda x: x[task.microbatch], self._batches)

    def _tasks(
        self, passes: Table, ticks: range, *, finishing: bool = False
    ) -> tuple[list[_Work], _Task]:
        """The branches that `ticks` need, and this rank's task in each tick."""
        branches: dict[_Work, int] = {}
        table = np.zeros((len(_Task._fields), len(ticks), self._ranks), np.int32)
        for row, rank in np.ndindex(len(ticks), self._ranks):
            at = ticks[row], rank
            if not 0 <= ticks[row] < len(passes.stage) or (stage := passes.stage[at]) == IDLE:
                continue
            work = self._stages[stage]
            if finishing and passes.microbatch[at] == self._microbatches - 1:
                earlier = (c for w in self._stages[rank : stage : self._ranks] for c in w.calls)
                work = dataclasses.replace(work, finished=finished_by(work.calls, earlier))
            branch = branches.setdefault(work, len(branches) + 1)
            table[:, row, rank] = (
                branch,
                passes.microbatch[at],
                passes.slot[at],
                self._starts[stage],
            )
        return list(branches), _Task(*jnp.asarray(table)[..., lax.axis_index(PIPELINE)])

    def _send(self, stream: PyTree, distance: int) -> PyTree:
        pairs = [
            (rank, (rank + distance) % self._ranks)
            for rank in range(self._ranks)
            if self._is_interleaved or 0 <= rank + distance < self._ranks
        ]
        return lax.ppermute(stream, PIPELINE, pairs)


def _stashed(work: _Work) -> tuple[Call, ...]:
    return work.calls[:-1] if work.is_last else work.calls


def _switch(run: Callable[..., Any], works: Sequence[_Work], task: _Task, *carry: Any) -> Any:
    branches = [functools.partial(run, work, task) for work in works]
    return lax.switch(task.branch, [lambda *carry: carry, *branches], *carry)


def _check_streams(streams: Sequence[PyTree]) -> None:
    def show(stream: PyTree) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", stream)

    for number, stream in enumerate(streams[1:]):
        if show(stream) != show(streams[0]):
            raise ValueError(
                f"In a pipeline every block must return the types that it takes, but block "
                f"{number} turns {show(streams[0])} into {show(stream)}. Cast or reshape it back."
            )
    if not all(map(is_float, jax.tree.leaves(streams[0]))):
        raise ValueError(
            f"A pipeline sends only floating-point arrays, but the stream is {show(streams[0])}. "
            "Take ids and masks from the batch, which run_block receives."
        )
