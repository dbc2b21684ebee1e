"""Next-token batches. Which sequences a step gets depends only on the seed and the step."""

from collections.abc import Iterator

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

    def training(self, step: int) -> Batch:
        """The batch after `step` steps. An epoch uses each training window once."""
        rows = []
        for sample in range(step * self._size, (step + 1) * self._size):
            epoch, place = divmod(sample, len(self._training))
            if epoch != self._epoch:
                generator = np.random.default_rng([self._seed, epoch])
                self._epoch, self._order = epoch, generator.permutation(self._training)
            rows.append(self._order[place])
        return self._batch(np.array(rows))

    def validation(self, batches: int) -> Iterator[Batch]:
        """At most `batches` batches, always the same. A mask hides the rows that fill the last."""
        available = len(self._validation)
        rows = self._validation[_spread(min(batches * self._size, available), available)]
        for first in range(0, len(rows), self._size):
            own = rows[first : first + self._size]
            batch = self._batch(np.resize(own, self._size))
            mask = np.broadcast_to(np.arange(self._size)[:, None] < len(own), batch["ids"].shape)
            yield batch | {"mask": mask}

    def _batch(self, rows: np.ndarray) -> Batch:
        windows = self._windows[rows].astype(np.int32)
        return {"ids": windows[:, :-1], "targets": windows[:, 1:]}


def _spread(chosen: int, total: int) -> np.ndarray:
    """`chosen` different numbers below `total`, evenly spaced."""
    return (2 * np.arange(chosen) + 1) * total // max(2 * chosen, 1)
