"""A Llama in PyTorch, with compiled blocks and loss, and cuDNN's attention. Prints JSON.

python benchmarks/torch_llama.py SIZES BATCHES.npz

Q, K and V are one matmul, and so are the gate and up projections. The residual stream is bf16.
"""

import json
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_gpt import measure


class Norm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, hidden, heads, kv_heads, inner):
        super().__init__()
        self.heads, self.head_size = [heads, kv_heads, kv_heads], hidden // heads
        self.attention_norm, self.mlp_norm = Norm(hidden, 1e-5), Norm(hidden, 1e-5)
        self.qkv = nn.Linear(hidden, sum(self.heads) * self.head_size, bias=False)
        self.output = nn.Linear(hidden, hidden, bias=False)
        self.gate_and_up = nn.Linear(hidden, 2 * inner, bias=False)
        self.down = nn.Linear(inner, hidden, bias=False)

    def forward(self, x, cos, sin):
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        query, key, value = projected.split(self.heads, 2)
        parts = rotated(query, cos, sin), rotated(key, cos, sin), value
        mixed = functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts), is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, layers, hidden, heads, length, vocabulary, kv_heads, inner, frequencies):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, hidden)
        self.blocks = nn.ModuleList(Block(hidden, heads, kv_heads, inner) for _ in range(layers))
        self.norm = Norm(hidden, 1e-5)
        angles = torch.outer(torch.arange(length), torch.tensor(frequencies))[:, None]
        self.cos, self.sin = angles.cos(), angles.sin()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
        for block in self.blocks:
            block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def loss(self, x, targets):
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def forward(self, ids, targets):
        x = self.tokens(ids).bfloat16()
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
        return self.loss(x, targets)


if __name__ == "__main__":
    with torch.device("cuda"):
        llama = Llama(*json.loads(sys.argv[1]))
    print(json.dumps(measure(llama, llama, sys.argv[2])))
