"""Makes batches in a thread, ahead of the steps that take them."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

_AHEAD = 4


class Prefetcher[T]:
    """Iterates over `make(step)` for each of `steps`. An error comes in its batch's turn.

    A context manager, within which the thread runs.
    """

    def __init__(self, make: Callable[[int], T], steps: Iterable[int]) -> None:
        self._make, self._steps = make, iter(steps)
        self.waited = 0.0
        """Seconds spent waiting for batches after the first."""

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(1, "jaxmp-data")
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[T]:
        futures = (self._pool.submit(self._make, step) for step in self._steps)
        coming = collections.deque(itertools.islice(futures, _AHEAD))
        if coming:
            coming[0].exception()
        while coming:
            start = time.perf_counter()
            coming.extend(itertools.islice(futures, 1))
            batch = coming.popleft().result()
            self.waited += time.perf_counter() - start
            yield batch
