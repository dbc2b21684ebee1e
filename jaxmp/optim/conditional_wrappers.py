"""Explains why an Optax wrapper that may skip an update cannot take these gradients.

`optax.MultiSteps`, `apply_if_finite`, `conditionally_mask` and `conditionally_transform` choose
with `lax.cond` between our result and a stand-in, and both must have one type. The stand-in has
the type of the gradients, or in `MultiSteps` the parameters' sharding. Ours cannot follow it: only
an fp32 update that is sharded as its parameter is lands exactly on the new weight.

JAX compares the two after the optimizer has returned, and its error names neither cause nor fix.
So the optimizer finds the wrapper on the call stack, and compares them first. If a later Optax
renames the branches, nothing is found, and JAX's own error is what the user sees.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import jax
from jax import lax

from jaxmp_kernels import SplitArray

_is_comparing = jax.make_user_context(False)


def check_branches() -> None:
    """Raises a TypeError if `lax.cond` is about to refuse the branches of a wrapper around us."""
    if _is_comparing.value or jax.config.jax_disable_jit:  # Without jit, only one branch runs.
        return
    for frame in _callers():
        if frame.f_globals.get("__name__", "").startswith("optax."):
            _compare(frame.f_code.co_qualname.partition(".")[0], frame.f_locals)


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _compare(wrapper: str, variables: dict[str, Any]) -> None:
    if wrapper == "MultiSteps":
        branches, names = ["_do_update", "_skip_update"], ["updates", "state", "params"]
    else:  # These branches ignore their one argument.
        branches, names = ["do_update", "reject_update"], ["params"]
    if not {*branches, *names} <= variables.keys():
        return
    args = [variables[name] for name in names]
    # Any other fault is the real trace's to report, from its own context.
    results = None
    with _is_comparing(True), contextlib.suppress(Exception):
        results = [jax.eval_shape(variables[branch], *args) for branch in branches]
    if results is None or _cond_accepts(*results):
        return
    updated, skipped = (jax.tree.leaves(x, lambda x: isinstance(x, SplitArray)) for x in results)
    fixes = {fix for pair in zip(updated, skipped, strict=False) for fix in _fixes(*pair)}
    if fixes:
        raise TypeError(
            f"optax.{wrapper} needs a step that it skips to have the types of one that it takes, "
            "but a jaxmp optimizer's updates are fp32 and sharded as the parameters are, unlike "
            f"these gradients. {' '.join(sorted(fixes))} Or put the wrapper inside: "
            f"jaxmp.with_master_weights(optax.{wrapper}(optax.adamw(...), ...), shard_axis=...)."
        )


def _cond_accepts(first: Any, second: Any) -> bool:
    def choose(which: jax.Array, first: Any, second: Any) -> Any:
        return lax.cond(which, lambda: first, lambda: second)

    try:
        jax.eval_shape(choose, True, first, second)
    except TypeError:
        return False
    return True


def _fixes(updated: Any, skipped: Any) -> Iterator[str]:
    if isinstance(updated, SplitArray) != isinstance(skipped, SplitArray):
        yield "Ask jaxmp.value_and_grad for reduce_dtype=jnp.float32."
    elif not isinstance(updated, SplitArray):
        if updated.dtype != skipped.dtype:
            yield "Cast them first, with optax.tree.cast(grads, jnp.float32)."
        if _placement(updated) != _placement(skipped):
            yield "Pass scatter=False to jaxmp.value_and_grad, or shard them as the parameters are."


def _placement(x: jax.ShapeDtypeStruct) -> Any:
    """Returns the shape, which is a shard's inside a `shard_map`, and the axes that shard it."""
    spec = getattr(x.sharding, "spec", ())
    return x.shape, {dim: axes for dim, axes in enumerate(spec) if axes}
