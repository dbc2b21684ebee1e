"""Makes batches in a thread, ahead of the steps that take them."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

_AHEAD = 4


class Prefetcher[T]:
    """Iterates over `make(step)` for each of `steps`. Use it in a `with` block.

    An error is raised when its batch is due. `waited` counts the seconds spent waiting for batches
    after the first.
    """

    def __init__(self, make: Callable[[int], T], steps: Iterable[int]) -> None:
        self._make, self._steps = make, iter(steps)
        self.waited = 0.0

    def __enter__(self) -> Self:
        self._pool = ThreadPoolExecutor(1, "jaxmp-data")
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[T]:
        futures = (self._pool.submit(self._make, step) for step in self._steps)
        queue = collections.deque(itertools.islice(futures, _AHEAD))
        if queue:
            queue[0].exception()  # This waits for the first batch, outside the timing.
        while queue:
            start = time.perf_counter()
            queue.extend(itertools.islice(futures, 1))
            batch = queue.popleft().result()
            self.waited += time.perf_counter() - start
            yield batch
