"""Batches of an objective's samples. Which ones a step gets depends only on the seed and step."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxmp.data.objectives import Objective
from jaxmp.data.order import Shuffle, Split, permutation, spaced

type Batch = dict[str, np.ndarray]
type Rows = np.ndarray | slice

_TRAINING, _VALIDATION = 1, 2


class Batches:
    def __init__(
        self,
        objective: Objective,
        *,
        size: int,
        val_fraction: float,
        seed: int,
        shuffle: Shuffle = "computed",
    ) -> None:
        if objective.count < (needed := 2 if val_fraction else 1):
            raise ValueError(objective.shortage(needed))
        self._objective, self._split = objective, Split(objective.count, val_fraction)
        self._size, self._seed, self._shuffle = size, seed, shuffle

    def training(self, step: int, share: Rows = slice(None)) -> Batch:
        """The rows `share` of the batch after `step` steps. An epoch uses each sample once."""
        drawn = np.arange(step * self._size, (step + 1) * self._size)[share]
        epochs, places = np.divmod(drawn, self._split.kept)
        for epoch in np.unique(epochs).tolist():
            permute = permutation(self._split.kept, self._seed, epoch, self._shuffle)
            places[epochs == epoch] = permute(places[epochs == epoch])
        samples = map(self._split.training_sample, places.tolist())
        return self._batch(list(samples), drawn.tolist(), _TRAINING)

    def validation(self, batches: int) -> Iterator[Callable[[Rows], Batch]]:
        """At most `batches` batches, always the same, each as a function that reads some rows."""
        available = self._split.held_out
        chosen = min(batches * self._size, available)
        for first in range(0, chosen, self._size):
            places = (spaced(n, chosen, available) for n in range(first, chosen)[: self._size])
            yield functools.partial(self._filled_up, [*map(self._split.validation_sample, places)])

    def _filled_up(self, samples: list[int], share: Rows) -> Batch:
        """The rows that fill the batch count in no loss."""
        own = np.resize(samples, self._size)[share].tolist()
        batch = self._batch(own, own, _VALIDATION)
        is_real = np.arange(self._size)[share] < len(samples)
        if "sentence_order" in batch:
            batch["sentence_order"][~is_real] = -1
        mask = batch.get("mask", np.ones(batch["targets"].shape, bool))
        return batch | {"mask": mask & is_real[:, None]}

    def _batch(self, samples: Sequence[int], draws: Sequence[int], use: int) -> Batch:
        """A sample's noise follows its draw's number, so it is new in each epoch."""
        rows = [
            self._objective.sample(sample, np.random.default_rng([self._seed, draw, use]))
            for sample, draw in zip(samples, draws, strict=True)
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
