"""Implements rotary position embeddings (RoPE; Su et al., 2021), with scaling for long contexts.

Feature i of a head and feature i + half are a point in a plane, which is rotated by the token's
position times `theta ** (-i / half)`. A score then depends on the distance between its query and
its key, and not on where they are.

A model reads a context `factor` times as long as it was first trained on if its rotations are that
much slower. "linear" slows all of them (Chen et al., 2023). "llama3" and "yarn" (Peng et al., 2023)
keep the fast ones, which tell neighbors apart, slow the slow ones, and blend those in between.
"""

import dataclasses
import math
from typing import Annotated, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.utils.ranges import Count, Positive, Range, check_ranges

Scaling = Literal["none", "linear", "llama3", "yarn"]
_READ_BY = {  # These are the scalings that read each setting.
    "factor": ("linear", "llama3", "yarn"),
    "original_positions": ("llama3", "yarn"),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), ("llama3",)),
    **dict.fromkeys(("beta_slow", "beta_fast", "attention_factor", "truncate"), ("yarn",)),
}


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotates queries or keys by their positions. It has no weights, so layers may share one.

    Attributes:
        theta: is the base of the wavelengths.
        scaling: is "none", "linear", "llama3" or "yarn".
        factor: says how many times slower a scaled rotation is.
        original_positions: is the context length before scaling, for "llama3" and "yarn".
        low_freq_factor, high_freq_factor: "llama3" scales a pair of features that turns fewer
            times than the first over the original context, and keeps one that turns more often
            than the second.
        beta_slow, beta_fast: are the same two numbers of turns for "yarn".
        attention_factor: multiplies the result in "yarn". The default is `1 + 0.1 * ln(factor)`.
        truncate: rounds the ends of "yarn"'s blend outwards, to whole pairs of features.
    """

    theta: Annotated[float, Range(above=1)] = 10_000.0
    scaling: Scaling = "none"
    factor: Positive = 1.0
    original_positions: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    attention_factor: Positive | None = None
    truncate: bool = True

    def __call__(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Rotates `x`, (batch, sequence, heads, head size), by `positions`, (batch or 1, sequence).

        The angles and the rotation are fp32, and the result has the dtype of `x`.
        """
        cos, sin = self.cos_and_sin(x, positions)
        may_be_learned = jnp.issubdtype(positions.dtype, jnp.floating)
        with jax.named_scope("rotary"):
            return (_rotate if may_be_learned else _rotate_by_constants)(x, cos, sin)

    def cos_and_sin(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the factors that rotate `x`, each (batch or 1, sequence, 1, half a head)."""
        self.check(x.shape[-1])
        if x.ndim != 4 or positions.shape not in (x.shape[:2], (1, x.shape[1])):
            raise ValueError(
                "Rotary takes (batch, sequence, heads, head size) with positions of the shape "
                f"(batch, sequence) or (1, sequence), not {x.shape} with {positions.shape}."
            )
        with jax.named_scope("rotary"):
            frequencies = self.frequencies(x.shape[-1])[None, None, None]
            angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
            cos, sin = jnp.cos(angles) * self._magnitude, jnp.sin(angles) * self._magnitude
            # Without the barrier, XLA computes the sines again for every head.
            return lax.optimization_barrier((cos, sin))

    def frequencies(self, head_size: int) -> np.ndarray:
        """Returns each pair's angle per position. It rounds to fp32 where transformers does."""
        exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
        plain = 1 / (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        scaled = self._scaled_share(plain).astype(np.float32)
        return plain * (1 - scaled) + plain / np.float32(self.factor) * scaled

    def check(self, head_size: int, prefix: str = "Rotary's ") -> None:
        """Raises unless the settings, which messages name with `prefix`, fit each other."""
        check_ranges(self, prefix)
        if self.scaling not in get_args(Scaling):
            known = ", ".join(get_args(Scaling))
            raise ValueError(f"{prefix}scaling is {self.scaling!r}. Use one of {known}.")
        if head_size % 2:
            raise ValueError(
                f"Rotary positions turn pairs of features, but a head has {head_size}. Use an even "
                "head size."
            )
        for name, scalings in _READ_BY.items():
            if self.scaling not in scalings and getattr(self, name) != getattr(Rotary, name):
                raise ValueError(
                    f"{prefix}{name} has no effect until you choose {prefix}scaling "
                    f"{' or '.join(scalings)}."
                )
        if self.scaling in ("llama3", "yarn") and self.original_positions is None:
            raise ValueError(
                f"{self.scaling} scaling needs {prefix}original_positions, the context length "
                "before scaling."
            )
        if self.scaling == "llama3" and self.low_freq_factor >= self.high_freq_factor:
            raise ValueError(f"{prefix}low_freq_factor must be below {prefix}high_freq_factor.")
        if self.beta_slow > self.beta_fast:
            raise ValueError(f"{prefix}beta_slow must not be above {prefix}beta_fast.")

    @property
    def _magnitude(self) -> float:
        if self.scaling != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def _scaled_share(self, frequencies: np.ndarray) -> np.ndarray:
        """Returns 0 for a pair that keeps its frequency, 1 for one that is scaled, or a blend."""
        pairs = len(frequencies)
        if self.scaling in ("none", "linear"):
            return np.full(pairs, self.scaling == "linear")
        assert self.original_positions is not None
        most_turns = self.original_positions / (2 * math.pi)  # The first pair turns this often.
        if self.scaling == "llama3":
            low, high = self.low_freq_factor, self.high_freq_factor
            return np.clip((high - most_turns * frequencies) / (high - low), 0, 1)
        # YaRN's blend is linear in the pair's number, between the pairs that make these turns.
        first, last = (
            pairs * math.log(most_turns / turns, self.theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([half.astype(x.dtype) for half in halves], -1)


# The gradient is rotated back in one pass, where JAX's own rule would pad and add the halves.
_rotate_by_constants = jax.custom_vjp(_rotate)
_rotate_by_constants.defvjp(
    lambda x, cos, sin: (_rotate(x, cos, sin), (cos, sin)),
    lambda saved, grad: (_rotate(grad, saved[0], -saved[1]), None, None),
)
