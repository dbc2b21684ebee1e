"""Turns a step's metrics into its line of `metrics.jsonl`, and times the steps."""

import functools
import time
from typing import Any

import jax
import numpy as np

from jaxmp.config.build import make_schedule
from jaxmp.config.schema import TrainConfig
from jaxmp.engine.state import State
from jaxmp.engine.step import StepMetrics
from jaxmp.optim.state import stats

_RATES_AT_ONCE = 2**14
"""Computing learning rates waits for the steps that are launched, so it is done seldom."""


class Meter:
    """For the steps that follow `state`."""

    def __init__(self, config: TrainConfig, state: State) -> None:
        self._first = int(state.step) + 1
        self._tokens = config.global_batch * sum(config.model.lengths)
        self._schedule, self._updates = make_schedule(config), int(stats(state.optimizer).count)
        self._rates = functools.lru_cache(1)(self._make_rates)
        self._rates(self._updates // _RATES_AT_ONCE)
        self._overlapping = 0.0
        self.seconds = 0.0
        """Of the steps after the first, which also compiles."""
        self.restart_clock()

    def _make_rates(self, block: int) -> np.ndarray:
        return np.asarray(self._schedule(block * _RATES_AT_ONCE + np.arange(_RATES_AT_ONCE)))

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def row(
        self, step: int, launched: StepMetrics, launch_seconds: float, *, is_newest: bool = False
    ) -> dict[str, Any]:
        """Waits for the step to end. `is_newest` says that no later one has been launched."""
        metrics, before = jax.device_get(launched), self._clock
        self.restart_clock()
        self.seconds += self._clock - before if step > self._first else 0
        # Where the host is the slower, a step may have ended before the last one was read.
        # The newest may even have run while we waited for that one, whose time then stands in.
        seconds = max(self._clock - before, launch_seconds, self._overlapping * is_newest)
        self._overlapping = 0.0 if is_newest or step == self._first else seconds
        block, place = divmod(self._updates, _RATES_AT_ONCE)
        rate = self._rates(block)[place]
        self._updates += not metrics.skipped
        return {
            "step": step,
            "loss": float(metrics.loss),
            "grad_norm": float(metrics.grad_norm),
            "learning_rate": float(rate),
            "loss_scale": float(metrics.loss_scale),
            "skipped": bool(metrics.skipped),
            "tokens_per_second": round(self._tokens / seconds, 1),
        }
