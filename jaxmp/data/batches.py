"""Stacks an objective's samples into batches, which depend only on the seed and the step."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxmp.data.objectives import Batch, Objective
from jaxmp.data.order import Shuffle, at_most, permutation

type Rows = np.ndarray | slice

_TRAINING, _VALIDATION = 1, 2


class Batches:
    """Makes any rows of any global batch, so that each process reads only its local rows."""

    def __init__(
        self,
        objective: Objective,
        *,
        size: int,
        val_fraction: float,
        seed: int,
        shuffle: Shuffle = "computed",
    ) -> None:
        self._objective, self._split = objective, objective.split(val_fraction)
        self._size, self._seed, self._shuffle = size, seed, shuffle

    def training(self, step: int, rows: Rows = slice(None)) -> Batch:
        """Returns `rows` of the batch after `step` steps. An epoch uses each sample once."""
        draws = np.arange(step * self._size, (step + 1) * self._size)
        objective = self._objective.for_batch(lambda: self._drawn(draws))
        return self._batch(objective, self._drawn(draws[rows]), draws[rows].tolist(), _TRAINING)

    def held_out(self, batches: int | None) -> list[int]:
        """Returns the validation samples, or evenly spaced ones for at most `batches` batches."""
        indices = at_most(self._split.held_out, batches and batches * self._size)
        return [*map(self._split.validation_sample, indices)]

    def in_order(self, samples: Sequence[int]) -> Iterator[Callable[[Rows], Batch]]:
        """Yields the batches that hold each of `samples` once, as functions that read some rows."""
        for first in range(0, len(samples), self._size):
            yield functools.partial(self._padded, samples[first : first + self._size])

    def _drawn(self, draws: np.ndarray) -> list[int]:
        epochs, indices = np.divmod(draws, self._split.kept)
        for epoch in np.unique(epochs).tolist():
            permute = permutation(self._split.kept, self._seed, epoch, self._shuffle)
            indices[epochs == epoch] = permute(indices[epochs == epoch])
        return [self._split.training_sample(index) for index in indices.tolist()]

    def _padded(self, samples: Sequence[int], rows: Rows) -> Batch:
        """Repeats `samples` to fill a batch, with no loss on the repeats."""
        local = np.resize(samples, self._size)[rows].tolist()
        is_real = np.arange(self._size)[rows] < len(samples)
        objective = self._objective.for_batch(lambda: samples)
        return objective.mask_padding(self._batch(objective, local, local, _VALIDATION), is_real)

    def _batch(
        self, objective: Objective, samples: Sequence[int], draws: Sequence[int], split: int
    ) -> Batch:
        """Seeds each sample by the number of its draw, so that its masks are new in each epoch."""
        rows = [
            objective.sample(sample, np.random.default_rng([self._seed, draw, split]))
            for sample, draw in zip(samples, draws, strict=True)
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
