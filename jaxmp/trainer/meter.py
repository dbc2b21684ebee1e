"""Turns a step's metrics into its line of `metrics.jsonl`, and times the steps."""

import functools
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmp.config.schedule import make_schedule
from jaxmp.config.schema import TrainConfig
from jaxmp.data.phases import Phases
from jaxmp.engine.state import State
from jaxmp.engine.step import StepMetrics
from jaxmp.metrics.flops import peak_flops
from jaxmp.optim.state import stats

# Evaluating the schedule waits for all launched steps, so it is done for many steps at once.
_RATES_AT_ONCE = 2**14


class Meter:
    """Measures the steps after `state`. `seconds` sums them, except those that compile."""

    def __init__(self, config: TrainConfig, state: State, mesh: Mesh, phases: Phases) -> None:
        self._phases = phases
        self._compiling = {int(state.step) + 1, *(x.steps + 1 for x in phases.stretches)}
        peaks = [peak_flops(x.device_kind, config.policy.compute_dtype) for x in mesh.devices.flat]
        self._peak = sum(filter(None, peaks)) if all(peaks) else None
        self._schedule, self._updates = make_schedule(config), int(stats(state.optimizer).count)
        self._rates = functools.lru_cache(1)(self._make_rates)
        self._rates(self._updates // _RATES_AT_ONCE)
        self.seconds = self._previous = 0.0
        self.restart_clock()

    def _make_rates(self, block: int) -> np.ndarray:
        return np.asarray(self._schedule(block * _RATES_AT_ONCE + np.arange(_RATES_AT_ONCE)))

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()

    def row(
        self,
        step: int,
        launched: StepMetrics,
        launch_seconds: float,
        flops_per_sample: float,
        tokens_per_sample: int,
        *,
        is_newest: bool = False,
    ) -> dict[str, Any]:
        """Waits for a step, and returns its row. `is_newest` says that no later one is launched."""
        metrics, before = jax.device_get(launched), self._clock
        self.restart_clock()
        if step not in self._compiling:
            self.seconds += self._clock - before
        # The time between two reads can understate a step. A slow host finds it already over, so
        # the launch time is a floor. The newest step may have run during the wait for the one
        # before, so that one's time is a floor too.
        seconds = max(self._clock - before, launch_seconds, self._previous if is_newest else 0)
        self._previous = 0.0 if is_newest or step in self._compiling else seconds
        block, index = divmod(self._updates, _RATES_AT_ONCE)
        rate = self._rates(block)[index]
        self._updates += not metrics.skipped
        samples = self._phases.batch(step - 1)
        flops_per_second = samples * flops_per_sample / seconds
        return {
            "step": step,
            "loss": float(metrics.loss),
            "grad_norm": float(metrics.grad_norm),
            "learning_rate": float(rate),
            "loss_scale": float(metrics.loss_scale),
            "skipped": bool(metrics.skipped),
            **({"global_batch": samples} if len(self._phases.stretches) > 1 else {}),
            "tokens_per_second": round(samples * tokens_per_sample / seconds, 1),
            "model_flops_per_second": float(f"{flops_per_second:.6g}"),
            **({"mfu": float(f"{flops_per_second / self._peak:.4g}")} if self._peak else {}),
        }
