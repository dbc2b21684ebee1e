"""Turns a run's settings into its learning-rate schedule."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from jaxmp.config.schema import TrainConfig, run_settings
from jaxmp.utils.ranges import SettingError

_LONGEST_DEFAULT_WARMUP = 2000


class Stages(NamedTuple):
    """Holds the last steps of the warm-up, of the peak rate and of the decay."""

    kind: str
    warmup: int
    stable: int
    end: int

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """Reads flattened settings. Those of an older run lack some, which had their defaults."""
        kind = settings.get("optimizer.schedule", "cosine")
        end = settings.get("optimizer.decay_steps") or settings["steps"]
        if (warmup := settings.get("optimizer.warmup_steps")) is None:
            warmup = min(max(end // 10, 1), _LONGEST_DEFAULT_WARMUP)
        if (stable := settings.get("optimizer.stable_steps")) is None:
            stable = max(end - max(end // 5, 1), warmup) if kind == "wsd" else warmup
        elif not warmup <= stable < end:
            raise SettingError(
                f"--optimizer.stable-steps {stable} must lie from the warm-up's end, step "
                f"{warmup}, to before the decay's, step {end}. It counts from the first step.",
                "optimizer.stable_steps",
            )
        return cls(kind, warmup, stable, max(end, stable + 1))

    def holds_the_peak_until(self, step: int) -> bool:
        return self.kind == "constant" or step <= self.stable

    def __str__(self) -> str:
        warmup = f"warm-up until step {self.warmup:,}"
        if self.kind == "constant":
            return f"{warmup}, then constant"
        stable = f", constant until {self.stable:,}" if self.kind == "wsd" else ""
        decay = "cosine" if self.kind == "cosine" else "linear"
        return f"{warmup}{stable}, then a {decay} decay until {self.end:,}"


def make_schedule(config: TrainConfig) -> optax.Schedule:
    """Returns the learning-rate schedule, shifted by one so that the first step's rate is not 0."""
    kind, warmup, stable, end = Stages.of(run_settings(config))
    peak, ratio = config.optimizer.learning_rate, config.optimizer.final_ratio
    if kind == "cosine":
        by_step = optax.warmup_cosine_decay_schedule(0.0, peak, warmup, end, peak * ratio)
        return lambda count: by_step(count + 1)

    # One formula serves the other three, so that they agree bit for bit until their decay starts.
    def rate(count: Any) -> jax.Array:
        step = jnp.asarray(count + 1, jnp.float32)
        left = jnp.clip((float(end) - step) / float(end - stable), 0, 1)
        is_decaying = (step > float(stable)) & (kind != "constant")
        factor = jnp.where(is_decaying, ratio + (1 - ratio) * left, 1)
        return peak * jnp.where(step < warmup, step / max(warmup, 1), factor)

    return rate
