"""PyTorch's fused AdamW on fp32 weights: the peer that adam_step.py runs. Prints JSON."""

import json
import statistics
import time

import torch

from trees import TREES

CALLS = 10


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


def on_tree(shapes):
    masters = [0.02 * torch.randn(shape, device="cuda") for shape in shapes]
    for master in masters:
        master.grad = 0.02 * torch.randn_like(master)
    halves = [master.bfloat16() for master in masters]
    optimizer = torch.optim.AdamW(masters, 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)

    def with_copy():
        optimizer.step()
        torch._foreach_copy_(halves, masters)

    return {
        "PyTorch fused AdamW": measure(optimizer.step),
        "PyTorch fused AdamW, with the bf16 copy": measure(with_copy),
    }


if __name__ == "__main__":
    results = {tree: on_tree(shapes) for tree, shapes in TREES.items()}
    print(json.dumps({"version": torch.__version__, **results}))
