"""Says how many samples each step takes, and from which corpora, over all phases of a run.

The run's samples are numbered in the order in which they are drawn, and so are each corpus's. A new
phase goes on counting where the last one stopped, so no corpus repeats or skips a sample.
"""

import bisect
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from jaxmp.data.blend import Blend, shares
from jaxmp.utils.ranges import COUNT, NON_NEGATIVE, Range

_STEP = Range(at_least=0, whole=True)


@dataclasses.dataclass(frozen=True)
class Phase:
    """Holds the settings that apply after `step` steps, with a weight for each corpus so far."""

    step: int
    global_batch: int
    ramp_batches: Sequence[int] = ()
    ramp_steps: Sequence[int] = ()
    data_weights: Sequence[float] = (1,)

    def __post_init__(self) -> None:
        """Refuses a damaged record. Settings have been checked, with better messages."""
        for size, step in zip(
            (self.global_batch, *self.ramp_batches), (self.step, *self.ramp_steps), strict=True
        ):
            COUNT.check("a phase's batch", size)
            _STEP.check("a phase's step", step)
        for weight in self.data_weights:
            NON_NEGATIVE.check("a weight", weight)
        if not any(self.data_weights):
            raise ValueError("a phase has no weights")

    def batch(self, step: int) -> int:
        """Returns the size of the batch after `step` steps."""
        return (*self.ramp_batches, self.global_batch)[bisect.bisect(self.ramp_steps, step)]

    def batches_from(self, step: int) -> list[tuple[int, int]]:
        """Returns the size after `step` steps and each later one, with the steps before it."""
        found = [(step, self.batch(step))]
        for later in self.ramp_steps:
            if later > step and self.batch(later) != found[-1][1]:
                found.append((later, self.batch(later)))
        return found


class Stretch(NamedTuple):
    """Stands for the steps of one batch size, which follow so many `steps` and `samples`."""

    steps: int
    samples: int
    batch: int


class _Mix(NamedTuple):
    samples: int
    shares: list[Fraction]
    blend: Blend
    taken: list[int]  # These are each corpus's samples before this blend starts.


class Phases:
    """Holds a run's phases, of which the first starts at step 0. Its size is theirs alone."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self.stretches: list[Stretch] = []
        for step, batch in _batch_changes(phases):
            if not self.stretches or batch != self.stretches[-1].batch:
                samples = self.samples(step) if self.stretches else 0
                self.stretches.append(Stretch(step, samples, batch))
        self._mixes: list[_Mix] = []
        corpora, last = len(phases[-1].data_weights), None
        for phase in phases:
            if (weights := shares(phase.data_weights, corpora)) != last:
                taken = self.taken(phase.step) if last else [0] * corpora
                padded = [*phase.data_weights, *[0] * corpora][:corpora]
                self._mixes.append(_Mix(self.samples(phase.step), weights, Blend(padded), taken))
                last = weights

    def batch(self, step: int) -> int:
        """Returns the size of the batch after `step` steps."""
        return _last(self.stretches, "steps", step).batch

    def shares(self, step: int) -> list[Fraction]:
        """Returns each corpus's share in the batch after `step` steps."""
        return _last(self._mixes, "samples", self.samples(step)).shares

    def samples(self, steps: int) -> int:
        stretch = _last(self.stretches, "steps", steps)
        return stretch.samples + (steps - stretch.steps) * stretch.batch

    def steps_for(self, samples: Fraction | int) -> int:
        """Returns the fewest steps that take at least `samples`."""
        stretch = _last(self.stretches, "samples", samples)
        return stretch.steps + math.ceil(Fraction(samples - stretch.samples, stretch.batch))

    def taken(self, steps: int) -> list[int]:
        """Returns how many samples of each corpus the first `steps` take."""
        mix = _last(self._mixes, "samples", samples := self.samples(steps))
        return list(map(operator.add, mix.taken, mix.blend.counts(samples - mix.samples)))

    def locate(self, sample: int) -> tuple[int, int]:
        """Returns the corpus of the run's `sample`, and its number among that corpus's draws."""
        mix = _last(self._mixes, "samples", sample)
        corpus, number = mix.blend.locate(sample - mix.samples)
        return corpus, mix.taken[corpus] + number


def _batch_changes(phases: Sequence[Phase]) -> Iterator[tuple[int, int]]:
    ends = [*(phase.step for phase in phases[1:]), math.inf]
    for phase, end in zip(phases, ends, strict=True):
        yield from (change for change in phase.batches_from(phase.step) if change[0] < end)


def _last[T](entries: list[T], field: str, at_most: Fraction | int) -> T:
    return entries[bisect.bisect(entries, at_most, key=operator.attrgetter(field)) - 1]
