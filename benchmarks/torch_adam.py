"""PyTorch's fused AdamW and FlashOptim: the peers that adam_step.py runs. Prints JSON."""

import json
import statistics
import time

import torch

from trees import TREES

CALLS = 10
FLASHOPTIM = "FlashOptim for PyTorch"


def measure(step):
    def repeat():
        start = time.perf_counter()
        for _ in range(CALLS):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / CALLS * 1e3

    wall = statistics.median([repeat() for _ in range(6)][1:])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        repeat()
    kernels = [
        event
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    return {"device_ms": sum(k.device_time for k in kernels) / CALLS / 1e3, "wall_ms": wall}


def random_parameters(shapes, dtype):
    params = [0.02 * torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = 0.02 * torch.randn_like(param)
    return params


def sizes(params, optimizer, copies=()):
    """Bytes a parameter: those held, and those that a step must read and write."""

    def count(x):
        if isinstance(x, torch.Tensor):
            return x.nbytes
        parts = x.values() if isinstance(x, dict) else getattr(x, "__dict__", {}).values()
        return sum(count(part) for part in parts if isinstance(part, torch.Tensor | dict))

    total, weights = sum(x.numel() for x in params), sum(map(count, params))
    state = sum(count(x) for own in optimizer.state.values() for x in own.values())
    copied = sum(map(count, copies))
    return {
        "bytes_a_parameter": (2 * weights + state + copied) / total,
        "bytes_moved": (3 * weights + 2 * state + copied) / total,
    }


def fused_adamw(shapes):
    masters = random_parameters(shapes, torch.float32)
    halves = [master.bfloat16() for master in masters]
    optimizer = torch.optim.AdamW(masters, 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)

    def with_copy():
        optimizer.step()
        torch._foreach_copy_(halves, masters)

    return {
        "PyTorch fused AdamW": measure(optimizer.step) | sizes(masters, optimizer),
        "PyTorch fused AdamW, with the bf16 copy": measure(with_copy)
        | sizes(masters, optimizer, halves),
    }


def flash_adamw(shapes):
    from flashoptim import FlashAdamW

    params, rows = random_parameters(shapes, torch.bfloat16), {}
    for bits in (24, 32):
        optimizer = FlashAdamW(params, 1e-3, (0.9, 0.95), weight_decay=0.1, master_weight_bits=bits)
        rows[f"{FLASHOPTIM}, {bits}-bit master"] = measure(optimizer.step) | sizes(
            params, optimizer
        )
    return rows


if __name__ == "__main__":
    results, failures = {tree: fused_adamw(shapes) for tree, shapes in TREES.items()}, {}
    try:
        for tree, shapes in TREES.items():
            results[tree] |= flash_adamw(shapes)
    except Exception as error:
        failures[FLASHOPTIM] = f"{type(error).__name__}: {error}"[:300]
    print(json.dumps({"did_not_run": failures, **results}))
