"""PyTorch's fused AdamW and FlashOptim: the peers that adam_step.py runs.

It takes the names of trees, compiles, waits for the end of its input, measures and prints JSON.
"""

import contextlib
import json
import statistics
import sys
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
    if not kernels:
        raise RuntimeError("The step launched no kernel.")
    return {"device_ms": sum(k.device_time for k in kernels) / CALLS / 1e3, "wall_ms": wall}


def random_parameters(shapes, dtype):
    params = [0.02 * torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    for param in params:
        param.grad = 0.02 * torch.randn_like(param)
        param.requires_grad_()  # Or FlashOptim passes over it.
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


@torch.no_grad()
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


def flash_optimizers(params):
    import triton
    from flashoptim import FlashAdamW, optimizers

    # Only the kernels that make the first state tune themselves, anew for every size.
    for kernel in vars(optimizers).values():
        if isinstance(kernel, triton.runtime.Autotuner):
            kernel.configs = kernel.configs[:1]
    for bits in (24, 32):
        yield bits, FlashAdamW(params, 1e-3, (0.9, 0.95), weight_decay=0.1, master_weight_bits=bits)


def flash_adamw(shapes):
    params = random_parameters(shapes, torch.bfloat16)
    return {
        f"{FLASHOPTIM}, {bits}-bit master": measure(optimizer.step) | sizes(params, optimizer)
        for bits, optimizer in flash_optimizers(params)
    }


def main(trees):
    results, failures = {tree: {} for tree in trees}, {}

    @contextlib.contextmanager
    def noting_failure():
        try:
            yield
        except Exception as error:
            failures[FLASHOPTIM] = f"{type(error).__name__}: {error}"[:300]

    with noting_failure():
        for _, optimizer in flash_optimizers(random_parameters([(256, 256)], torch.bfloat16)):
            optimizer.step()
    sys.stdin.read()
    for tree in trees:
        results[tree] |= fused_adamw(TREES[tree])
        with noting_failure():
            results[tree] |= flash_adamw(TREES[tree])
    print(json.dumps({"did_not_run": failures, **results}))


if __name__ == "__main__":
    main(sys.argv[1:])
