"""Stacks samples into batches, which depend only on the seed, the step and the run's phases."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxmp.data.objectives import Batch, Objective
from jaxmp.data.order import Shuffle, at_most, permutation
from jaxmp.data.phases import Phase, Phases

type Rows = np.ndarray | slice

_TRAINING, _VALIDATION = 1, 2


class Batches:
    """Makes any rows of any global batch, so that each process reads only its local rows.

    With `phases`, training has their batch sizes, and blends `objective` with the `others`.
    Validation takes only `objective`, in batches of `size`.
    """

    def __init__(
        self,
        objective: Objective,
        *others: Objective,
        size: int,
        val_fraction: float,
        seed: int,
        shuffle: Shuffle = "computed",
        phases: Phases | None = None,
    ) -> None:
        self._objectives = objective, *others
        self._splits = [x.split(val_fraction) for x in self._objectives]
        self._size, self._seed, self._shuffle = size, seed, shuffle
        self._phases = phases or Phases([Phase(0, size)])

    def training(self, step: int, rows: Rows = slice(None)) -> Batch:
        """Returns `rows` of the batch after `step` steps. An epoch uses each sample once."""
        draws = np.arange(self._phases.samples(step), self._phases.samples(step + 1))
        # Only a classifier's samples depend on the rest of their batch, and it is never blended.
        first = self._objectives[0].for_batch(lambda: self._drawn(draws)[1])
        objectives, (corpora, samples) = (first, *self._objectives[1:]), self._drawn(draws[rows])
        chosen = (objectives[corpus] for corpus in corpora)
        return self._batch(zip(chosen, samples, draws[rows].tolist(), strict=True), _TRAINING)

    def held_out(self, batches: int | None) -> list[int]:
        """Returns the validation samples, or evenly spaced ones for at most `batches` batches."""
        indices = at_most(self._splits[0].held_out, batches and batches * self._size)
        return [*map(self._splits[0].validation_sample, indices)]

    def in_order(self, samples: Sequence[int]) -> Iterator[Callable[[Rows], Batch]]:
        """Yields the batches that hold each of `samples` once, as functions that read some rows."""
        for first in range(0, len(samples), self._size):
            yield functools.partial(self._padded, samples[first : first + self._size])

    def _drawn(self, draws: np.ndarray) -> tuple[list[int], list[int]]:
        """Returns each draw's corpus and its sample. A corpus has the order that it has alone."""
        corpora, numbers = np.array([*map(self._phases.locate, draws.tolist())]).T
        epochs, indices = np.divmod(numbers, np.array([x.kept for x in self._splits])[corpora])
        for corpus, epoch in {*zip(corpora.tolist(), epochs.tolist(), strict=True)}:
            shuffle = "computed" if corpus else self._shuffle
            permute = permutation(self._splits[corpus].kept, self._seed, epoch, shuffle)
            chosen = (corpora == corpus) & (epochs == epoch)
            indices[chosen] = permute(indices[chosen])
        pairs = zip(corpora.tolist(), indices.tolist(), strict=True)
        return corpora.tolist(), [self._splits[corpus].training_sample(x) for corpus, x in pairs]

    def _padded(self, samples: Sequence[int], rows: Rows) -> Batch:
        """Repeats `samples` to fill a batch, with no loss on the repeats."""
        local = np.resize(samples, self._size)[rows].tolist()
        is_real = np.arange(self._size)[rows] < len(samples)
        objective = self._objectives[0].for_batch(lambda: samples)
        batch = self._batch(((objective, sample, sample) for sample in local), _VALIDATION)
        return objective.mask_padding(batch, is_real)

    def _batch(self, draws: Iterable[tuple[Objective, int, int]], split: int) -> Batch:
        """Seeds each sample by the number of its draw, so that its masks are new in each epoch."""
        rows = [
            objective.sample(sample, np.random.default_rng([self._seed, draw, split]))
            for objective, sample, draw in draws
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
