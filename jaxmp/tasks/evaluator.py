"""Runs a model forward over an objective's samples, each exactly once, on any mesh."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.config.schema import TrainConfig
from jaxmp.data.batches import Batches, Rows
from jaxmp.data.objectives import Objective
from jaxmp.engine.split_model import Measure
from jaxmp.engine.state import State
from jaxmp.engine.step import TrainStep
from jaxmp.models.base import Batch

type Progress = Callable[[int, int], object]
"""It is told how many samples are done, and how many there are."""


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Holds a step with its state. All processes of a job must call each method together."""

    step: TrainStep
    state: State
    config: TrainConfig
    progress: Progress

    def __call__(self, batch: Any, measure: Measure | None = None, **options: Any) -> Any:
        return self.step.evaluate(self.state, batch, measure, **options)

    def sums(self, objective: Objective, samples: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each of the model's summed losses, and the number of targets in each."""
        loss, count = np.sum([*self._results(objective, samples, None)], axis=0, dtype=np.float64)
        return np.atleast_1d(loss), np.atleast_1d(count)

    def rows(
        self, objective: Objective, samples: Sequence[int], measure: Measure
    ) -> Iterator[np.ndarray]:
        """Yields, in order, each sample's row of `measure(model, hidden states, microbatch)`."""
        size = self.config.global_batch
        for number, (rows, _) in enumerate(
            self._results(objective, samples, _Placed(measure, size))
        ):
            yield from rows[: len(samples) - number * size]

    def _results(
        self, objective: Objective, samples: Sequence[int], measure: Measure | None
    ) -> Iterator[Any]:
        """Yields each batch's result once the next is launched, so that the device never waits."""
        size, launched = self.config.global_batch, None

        def numbered(read: Callable[[Rows], Any], rows: np.ndarray) -> Any:
            return read(rows) | ({} if measure is None else {"row": rows.astype(np.int32)})

        batches = Batches(objective, size=size, val_fraction=0, seed=self.config.seed)
        for number, read in enumerate(batches.in_order(samples)):
            batch = self.step.read_batch(size, functools.partial(numbered, read))
            launched, earlier = self(batch, measure), launched
            if earlier is not None:
                yield jax.device_get(earlier)
            self.progress(number * size, len(samples))
        last = jax.device_get(launched)
        self.progress(len(samples), len(samples))
        yield last


@dataclasses.dataclass(frozen=True)
class _Placed:
    """Puts a microbatch's rows in their places among zeros, since the step sums all results."""

    measure: Measure
    size: int

    def __call__(self, model: Any, hidden: Any, batch: Batch) -> jax.Array:
        rows = self.measure(model, hidden, batch).astype(jnp.float32)
        return jnp.zeros((self.size, *rows.shape[1:])).at[batch["row"]].set(rows)
