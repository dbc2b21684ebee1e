"""Stacks an objective's samples into batches, which depend only on the seed and the step."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxmp.data.objectives import Batch, Objective
from jaxmp.data.order import Shuffle, permutation, spaced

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
        draws = np.arange(step * self._size, (step + 1) * self._size)[rows]
        epochs, indices = np.divmod(draws, self._split.kept)
        for epoch in np.unique(epochs).tolist():
            permute = permutation(self._split.kept, self._seed, epoch, self._shuffle)
            indices[epochs == epoch] = permute(indices[epochs == epoch])
        samples = [self._split.training_sample(index) for index in indices.tolist()]
        return self._batch(samples, draws.tolist(), _TRAINING)

    def validation(self, batches: int) -> Iterator[Callable[[Rows], Batch]]:
        """Yields at most `batches` batches, always the same, as functions that read some rows."""
        available = self._split.held_out
        chosen = min(batches * self._size, available)
        for first in range(0, chosen, self._size):
            indices = (spaced(n, chosen, available) for n in range(first, chosen)[: self._size])
            yield functools.partial(self._padded, [*map(self._split.validation_sample, indices)])

    def _padded(self, samples: list[int], rows: Rows) -> Batch:
        """Repeats `samples` to fill a batch, with no loss on the repeats."""
        local = np.resize(samples, self._size)[rows].tolist()
        is_real = np.arange(self._size)[rows] < len(samples)
        return self._objective.mask_padding(self._batch(local, local, _VALIDATION), is_real)

    def _batch(self, samples: Sequence[int], draws: Sequence[int], split: int) -> Batch:
        """Seeds each sample by the number of its draw, so that its masks are new in each epoch."""
        rows = [
            self._objective.sample(sample, np.random.default_rng([self._seed, draw, split]))
            for sample, draw in zip(samples, draws, strict=True)
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
