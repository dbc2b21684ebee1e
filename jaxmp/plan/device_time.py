"""Estimates how long a GPU takes for a program's own operations, from its published rates.

A matmul takes the time of its FLOPs and some of that of its bytes, so narrow ones are less
efficient. Any other fusion or kernel takes the time of the bytes that it reads and writes. A fused
attention also pays for its softmax, bias and dropout, which tensor cores do not compute.

A GPU reaches only a share of each rate. The constants below are round numbers that suit the steps
timed on an H100, and are assumed for the other GPUs.
"""

import math
from collections.abc import Container, Iterator

from jax import lax
from jax.extend.core import primitives

from jaxmp.plan.fusion import IN_PLACE, VIEWS, fuse
from jaxmp.plan.hardware import GPU
from jaxmp.plan.ir import BARRIER, COLLECTIVES, KERNEL, Operation, Program, Value

_OF_PEAK, _OF_BANDWIDTH = 0.75, 0.9
_EXPOSED_BYTES = 0.5  # A matmul hides the rest of its loads and stores behind its arithmetic.
_FLOPS_A_SCORE_OPERATION = 1.5
_LAUNCH_SECONDS = 2e-6
_SMALL_BYTES = 2**16  # XLA merges operations on less into the launches of others.
_READ_WHAT_THEY_WRITE = {lax.slice_p, lax.dynamic_slice_p, lax.gather_p}
_EPILOGUES = {lax.add_p, primitives.add_jaxvals_p, lax.mul_p}


def seconds(program: Program, gpu: GPU, attended: float) -> float:
    """Returns the time without collectives, and without the bodies of loops and conditionals.

    `attended` is the share of all pairs of a query and a key that a fused attention computes.
    """
    total = 0.0
    matmuls = {x.outputs[0]: x for x in program.operations if x.primitive is lax.dot_general_p}
    for fusion in fuse(program)[0]:
        primitive, size = fusion.primitive, _bytes(fusion)
        if primitive in (BARRIER, *COLLECTIVES) or (fusion.bodies and primitive is not KERNEL):
            continue
        if primitive is lax.dot_general_p:
            computing = _matmul_seconds(matmuls[fusion.outputs[0]], gpu)
        elif primitive is KERNEL:
            computing = _kernel_seconds(fusion, gpu, attended)
        elif size < _SMALL_BYTES or _is_free(fusion, matmuls):
            continue
        else:
            computing = 0
        moving = size / gpu.bandwidth / _OF_BANDWIDTH
        total += _LAUNCH_SECONDS + max(computing + _EXPOSED_BYTES * moving, moving)
    return total


def _is_free(fusion: Operation, from_matmuls: Container[Value]) -> bool:
    """Returns whether XLA only relabels the operand, or has a matmul scale or add as it stores."""
    large = [x for x in fusion.inputs if x.bytes >= _SMALL_BYTES]
    keeps_size = {x.bytes for x in large} == {x.bytes for x in fusion.outputs}
    if fusion.primitive is lax.transpose_p or fusion.primitive.name == "reshard":
        return keeps_size and len(large) == 1
    follows_matmul = fusion.primitive in _EPILOGUES and any(x in from_matmuls for x in large)
    return follows_matmul and keeps_size and len(large) <= 1 + (fusion.primitive is not lax.mul_p)


def _bytes(fusion: Operation) -> int:
    read, written = ([x.bytes for x in side] for side in (fusion.inputs, fusion.outputs))
    if fusion.primitive in IN_PLACE:  # The largest operand is the one that is updated.
        return 2 * (sum(read) - max(read, default=0))
    if fusion.primitive in _READ_WHAT_THEY_WRITE:
        return 2 * sum(written)
    return sum(read) + sum(written)


def _kernel_seconds(kernel: Operation, gpu: GPU, attended: float) -> float:
    """Reads the kernel's XLA reference. Only that of an attention has batched matmuls."""
    operations = list(_within(kernel))
    matmuls = [x for x in operations if x.primitive is lax.dot_general_p]
    if not any(x.params["dimension_numbers"][1][0] for x in matmuls):
        return sum(_matmul_seconds(x, gpu) for x in matmuls)
    total = sum(map(_flops, matmuls)) / gpu.flops / _OF_PEAK  # The reference's may be in fp32.
    scores = max(math.prod(x.outputs[0].shape) for x in matmuls)
    others = (x for x in operations if x.primitive not in (lax.dot_general_p, *VIEWS))
    count = sum(math.prod(x.outputs[0].shape) == scores for x in others)
    return attended * (total + _FLOPS_A_SCORE_OPERATION * count * scores / gpu.fp32_flops)


def _within(operation: Operation) -> Iterator[Operation]:
    for inner in (x for body in operation.bodies for x in body.operations):
        yield from _within(inner) if inner.bodies else [inner]


def _flops(matmul: Operation) -> int:
    (contracted, _), _ = matmul.params["dimension_numbers"]
    left, result = matmul.inputs[0], matmul.outputs[0]
    return 2 * math.prod(left.shape[dim] for dim in contracted) * math.prod(result.shape)


def _matmul_seconds(matmul: Operation, gpu: GPU) -> float:
    itemsize = matmul.inputs[0].bytes // max(math.prod(matmul.inputs[0].shape), 1)
    rates = {1: gpu.fp8_flops, 4: gpu.fp32_flops}
    return _flops(matmul) / (rates.get(itemsize) or gpu.flops) / _OF_PEAK
