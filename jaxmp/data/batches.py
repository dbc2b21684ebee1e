"""Next-token batches. Which sequences a step gets depends only on the seed and the step."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

type Batch = dict[str, np.ndarray]


class Batches:
    """Cuts `tokens` into windows that do not overlap, and holds out evenly spaced ones."""

    def __init__(
        self, tokens: np.ndarray, *, length: int, size: int, val_fraction: float, seed: int
    ) -> None:
        width = length + 1
        count, needed = len(tokens) // width, 2 if val_fraction else 1
        if count < needed:
            raise ValueError(
                f"The corpus has {len(tokens)} tokens, but sequences of {length} need at least "
                f"{needed * width}. Give more text, or lower --model.sequence-length."
            )
        self._windows = tokens[: count * width].reshape(count, width)
        held_out = max(round(count * val_fraction), 1) if val_fraction else 0
        self._validation = _spread(held_out, count)
        self._training = np.setdiff1d(np.arange(count), self._validation)
        self._size = size
        self._seed = seed
        self._epoch, self._order = -1, self._training

    def training(self, step: int, share: np.ndarray | slice = slice(None)) -> Batch:
        """The rows `share` of the batch after `step` steps. An epoch uses each window once."""
        rows = []
        for sample in np.arange(step * self._size, (step + 1) * self._size)[share].tolist():
            epoch, place = divmod(sample, len(self._training))
            if epoch != self._epoch:
                generator = np.random.default_rng([self._seed, epoch])
                self._epoch, self._order = epoch, generator.permutation(self._training)
            rows.append(self._order[place])
        return self._batch(np.array(rows))

    def validation(self, batches: int) -> Iterator[Callable[[np.ndarray | slice], Batch]]:
        """At most `batches` batches, always the same, each as a function that reads some rows."""
        available = len(self._validation)
        rows = self._validation[_spread(min(batches * self._size, available), available)]
        for first in range(0, len(rows), self._size):
            yield functools.partial(self._filled_up, rows[first : first + self._size])

    def _filled_up(self, rows: np.ndarray, share: np.ndarray | slice) -> Batch:
        """A mask hides the rows that fill the batch."""
        batch = self._batch(np.resize(rows, self._size)[share])
        is_real = np.arange(self._size)[share, None] < len(rows)
        return batch | {"mask": np.broadcast_to(is_real, batch["ids"].shape)}

    def _batch(self, rows: np.ndarray) -> Batch:
        windows = self._windows[rows].astype(np.int32)
        return {"ids": windows[:, :-1], "targets": windows[:, 1:]}


def _spread(chosen: int, total: int) -> np.ndarray:
    """`chosen` different numbers below `total`, evenly spaced."""
    return (2 * np.arange(chosen) + 1) * total // max(2 * chosen, 1)
