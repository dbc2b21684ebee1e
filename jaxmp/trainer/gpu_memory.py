"""Sets the share of each GPU's memory that JAX takes, which it reads once, as it opens the GPUs."""

import os

from jaxmp.plan.hardware import DEFAULT_SHARE

_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
# JAX still obeys this deprecated name, but refuses to start if both are set.
_OLD_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def set_share(fraction: float | None) -> None:
    """Overrides the environment, unless `fraction` is None. Call it before JAX uses any device."""
    if fraction is not None:
        os.environ.pop(_OLD_VARIABLE, None)
        os.environ[_VARIABLE] = str(fraction)


def share() -> float:
    return float(os.environ.get(_VARIABLE) or os.environ.get(_OLD_VARIABLE) or DEFAULT_SHARE)
