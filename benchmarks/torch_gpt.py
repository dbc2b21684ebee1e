"""The peer in PyTorch: torch.compile, bf16 autocast, SDPA, fused AdamW and clipping. Prints JSON.

python benchmarks/torch_gpt.py SIZES BATCHES.npz
"""

import json
import statistics
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from turns import wait_for_turn

ROUND = 10


class Block(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.output = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)

    def forward(self, x):
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, layers, hidden, heads, length, vocabulary):
        super().__init__()
        self.tokens = nn.Embedding(-(-vocabulary // 128) * 128, hidden)
        self.positions = nn.Embedding(length, hidden)
        self.blocks = nn.Sequential(*(Block(hidden, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(hidden)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids, targets):
        x = self.norm(self.blocks(self.tokens(ids) + self.positions.weight))
        logits = functional.linear(x, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def measure(model, compiled, batches):
    """Trains `model`, whose loss is `compiled(ids, targets)`, on the batches of an .npz file."""
    stored = np.load(batches)
    ids, targets = (torch.from_numpy(stored[name]).long().cuda() for name in ("ids", "targets"))
    rates = stored["rates"].tolist()
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def gradients(number):
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(ids[number].clone(), targets[number].clone())
        loss.backward()
        return loss.detach()

    gradients(0)
    optimizer.zero_grad()
    torch.cuda.empty_cache()
    wait_for_turn()
    torch.cuda.reset_peak_memory_stats()  # The compiler's trials do not count.
    times = []
    for first in range(0, len(ids), ROUND):
        start = time.perf_counter()
        for number in range(first, first + ROUND):
            loss = gradients(number)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for group in optimizer.param_groups:
                group["lr"] = rates[number]
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / ROUND * 1e3)
    return {
        "step_ms": statistics.median(times[1:]),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "last_loss": float(loss),
        "torch": torch.__version__,
    }


if __name__ == "__main__":
    with torch.device("cuda"):
        gpt = GPT(*json.loads(sys.argv[1]))
    print(json.dumps(measure(gpt, torch.compile(gpt, dynamic=False), sys.argv[2])))
