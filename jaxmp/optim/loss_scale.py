"""Static and dynamic loss scaling (Micikevicius et al., 2018).

Gradients below about 6e-8 vanish in fp16. Multiplying the loss by a scale lifts them into range,
and the optimizer divides the scale out again in fp32. The best scale is the largest that does not
overflow. A dynamic scale searches for it, as Megatron's `DynamicGradScaler` does: it grows while
the gradients stay finite, and backs off when they overflow.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.optim.hyperparams import check_number
from jaxmp.utils.ranges import POSITIVE, Range

_CEILING = 2.0**64  # This keeps the scale and its inverse normal fp32 numbers.


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that falls when gradients overflow and rises when they do not.

    Pass it as an optimizer's `loss_scale`. A step that overflows is skipped. The scale starts at
    `initial`, and is multiplied by `factor` after every `window` finite steps in a row. It is
    divided by `factor` after `hysteresis` overflows in a row, and after each further one. It stays
    between `floor` and 2**64.
    """

    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 2
    floor: float = 1.0
    factor: float = 2.0

    def __post_init__(self) -> None:
        steps = Range(at_least=1, whole=True)
        for name, bounds in (
            ("floor", POSITIVE),
            ("initial", Range(at_least=self.floor, at_most=_CEILING)),
            ("window", steps),
            ("hysteresis", steps),
            ("factor", Range(above=1)),
        ):
            value = getattr(self, name)
            bounds.check(name, 1 if value is True else value, f"DynamicLossScale's {name}")


type LossScale = DynamicLossScale | jax.typing.ArrayLike | None
type LossScaleOption = LossScale | Literal["dynamic"]


class LossScaleState(NamedTuple):
    """`finite_steps` and `overflows` count consecutive steps."""

    scale: jax.Array
    finite_steps: jax.Array
    overflows: jax.Array


def read_option(option: LossScaleOption) -> LossScale:
    if isinstance(option, str):
        if option != "dynamic":
            raise ValueError(
                f'Unknown loss_scale {option!r}. Use a number, "dynamic" or a DynamicLossScale.'
            )
        return DynamicLossScale()
    if option is not None and not isinstance(option, DynamicLossScale):
        check_number("loss_scale", option, POSITIVE)
    return option


def initial_state(setting: LossScale) -> LossScaleState:
    scale = setting.initial if isinstance(setting, DynamicLossScale) else setting
    return LossScaleState(
        jnp.array(scale, jnp.float32), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    )


def next_state(setting: LossScale, state: LossScaleState, found_inf: jax.Array) -> LossScaleState:
    if not isinstance(setting, DynamicLossScale):
        return state._replace(scale=jnp.full_like(state.scale, initial_state(setting).scale))
    overflows = jnp.where(found_inf, state.overflows + 1, 0)
    finite_steps = jnp.where(found_inf, 0, state.finite_steps + 1)
    rises = finite_steps >= setting.window
    scale = jnp.where(rises, state.scale * setting.factor, state.scale)
    scale = jnp.where(overflows >= setting.hysteresis, scale / setting.factor, scale)
    return LossScaleState(
        jnp.clip(scale, setting.floor, _CEILING), jnp.where(rises, 0, finite_steps), overflows
    )
