"""Defines two identity operations that JAX lacks. Both vanish when they are lowered."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import ManualAxisType

from jaxmp_kernels import backend


def require_cuda(x: jax.Array) -> jax.Array:
    """Returns `x`, in a program that lowers only for CUDA.

    The check waits for lowering because only then is the platform known: a machine with no GPU
    may well export or compile for one.
    """
    return x if backend.mode().interpret else _require_cuda_p.bind(x)


def retype(x: jax.Array, axis_type: ManualAxisType) -> jax.Array:
    """Returns `x`, declared to vary over other manual axes.

    Pallas refuses to write to an array that `shard_map` types as varying.
    """
    return x if jax.typeof(x).mat == axis_type else _retype_p.bind(x, axis_type=axis_type)


def varying_type(arrays: Sequence[jax.Array]) -> ManualAxisType:
    """Returns the manual axes over which a result of all of `arrays` varies."""
    return ManualAxisType(varying=frozenset().union(*(jax.typeof(x).mat.varying for x in arrays)))


def _identity(context: mlir.LoweringRuleContext, x: Any, **_: Any) -> list[Any]:
    return [x]


def _refuse(context: mlir.LoweringRuleContext, x: Any) -> list[Any]:
    platforms = ", ".join(context.module_context.platforms).upper()
    raise ValueError(
        f'implementation="pallas" needs an NVIDIA GPU, but this program is for {platforms}. Use '
        'implementation="xla", or None to choose by the hardware.'
    )


_require_cuda_p = Primitive("require_cuda")
_require_cuda_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_require_cuda_p, _refuse)
mlir.register_lowering(_require_cuda_p, _identity, platform="cuda")

_retype_p = Primitive("retype")
_retype_p.def_abstract_eval(lambda x, axis_type: x.update(manual_axis_type=axis_type))
mlir.register_lowering(_retype_p, _identity)
