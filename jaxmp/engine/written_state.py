"""Refuses a forward pass that writes to the model's arrays, because the step would drop that.

An array that is still the same object after the pass was not written. But `nnx.remat` and
`nnx.scan` hand every array back as a new one, so for the others the program decides.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxmp.engine.jaxpr.forwarding import only_passes_on
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath

WRITTEN_STATE = (
    "make_train_step carries only parameters from step to step. Give BatchNorm "
    "use_running_average=True or replace it with LayerNorm or GroupNorm, and turn caches off. To "
    "keep such state, write your own step with jaxmp.value_and_grad(has_aux=True)."
)
_WRITTEN_KERNEL = (
    "nnx.WeightNorm and nnx.SpectralNorm overwrite a kernel. In their place, write a layer that "
    "normalizes its kernel where it uses it."
)

type Values = Mapping[KeyPath, Any]


def run_read_only(run: Callable[[Values], tuple[Any, Values, Values]], values: Values) -> Any:
    """`run(values)` gives a result, and the model's arrays before and after. Returns the result."""
    result, before, after = run(values)
    if suspects := [path for path, x in before.items() if after.get(path) is not x]:
        if not all(path in after for path in suspects):
            raise _error(min(set(suspects) - after.keys()))

        def suspects_after(arrays: list[Any]) -> list[Any]:
            after = run({**values, **dict(zip(suspects, arrays, strict=True))})[2]
            return [after[path] for path in suspects]

        jaxpr = jax.make_jaxpr(suspects_after)([values[path] for path in suspects]).jaxpr
        if not only_passes_on(jaxpr, range(len(suspects))):
            written = (p for n, p in enumerate(suspects) if not only_passes_on(jaxpr, [n]))
            raise _error(next(written))
    return result


def _error(path: KeyPath) -> ValueError:
    part, *name = path
    where = trees.name(tuple(name)) + (" of a block" if part == "block" else "")
    fix = f" {_WRITTEN_KERNEL}" if name[-1:] == ["kernel"] else ""
    return ValueError(f"The forward pass writes to {where}, and {WRITTEN_STATE}{fix}")
