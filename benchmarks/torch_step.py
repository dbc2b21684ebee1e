"""Trains a peer in PyTorch for train_step.py, with bf16 autocast, clipping and fused AdamW.

python benchmarks/torch_step.py FOLDER

It reads job.json and batches.npz in FOLDER, and writes result.json there.
"""

import gc
import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_compiler import without_running
from turns import start_timing, wait_for_turn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# SDPA takes the first of these that supports the case.
ATTENTION = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]
NO_LOSS = -100


def build(job, *, shallow=False):
    """Returns a module that maps a batch to its loss. `shallow` asks for only what must compile."""
    family = job.model.family
    module = f"torch_{family}" if job.side.startswith("torch") else "torch_transformers"
    with torch.device(DEVICE):
        return importlib.import_module(module).build(job, shallow).train()


def load_batches(path):
    """Returns the batches on the GPU, with their mask folded into the targets."""
    arrays = dict(np.load(path))
    arrays["targets"] = np.where(arrays.pop("mask", True), arrays["targets"], NO_LOSS)
    return [
        {name: torch.tensor(x[step], device=DEVICE).long() for name, x in arrays.items()}
        for step in range(len(arrays["targets"]))
    ]


def loss_of(model, batch):
    with torch.autocast(DEVICE, torch.bfloat16), sdpa_kernel(ATTENTION, set_priority=True):
        return model(**batch)


def train(model, job, batches):
    trained, settings = [x for x in model.parameters() if x.requires_grad], job.optimizer
    groups = [
        {"params": [x for x in trained if x.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [x for x in trained if x.ndim == 1], "weight_decay": 0.0},
    ]
    betas = settings.b1, settings.b2
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.eps, fused=True)

    def step(number):
        loss = loss_of(model, batches[number])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = job.rates[number]
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    first_loss = step(0).item()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()  # The compiler's trials do not count.
    start_timing()
    times = []
    for numbers in np.array_split(range(1, len(batches)), job.rounds):
        start = time.perf_counter()
        last_loss = [step(number) for number in numbers][-1].item()
        times.append((time.perf_counter() - start) / len(numbers) * 1e3)
    return {
        "step_ms": statistics.median(times[1:]),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "state_gib": torch.cuda.memory_allocated() / 2**30,
        "first_loss": first_loss,
        "last_loss": last_loss,
        "trained_parameters": sum(x.numel() for x in trained),
    }


def main(folder):
    job = json.loads((folder / "job.json").read_text(), object_hook=lambda x: SimpleNamespace(**x))
    batches = load_batches(folder / "batches.npz")
    with without_running():
        loss_of(build(job, shallow=True), batches[0])
    gc.collect()
    torch.cuda.empty_cache()
    wait_for_turn(timed=False)
    result = train(build(job), job, batches)
    used = [name for name in ("torch", "torchao", "transformers", "peft") if name in sys.modules]
    result["versions"] = {name: sys.modules[name].__version__ for name in used}
    result["device"] = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    (folder / "result.json").write_text(json.dumps(result))
    os._exit(0)  # The next turn would wait for an orderly shutdown.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
