"""A Llama in PyTorch, with compiled blocks and loss.

Q, K and V are one matmul, and so are the gate and up projections. The residual stream is bf16.
Attention is cuDNN's, or on packed documents FlexAttention with a block mask for each batch.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_compiler import OPTIONS, compiled

_create_block_mask = torch.compile(create_block_mask, dynamic=False)


def document_mask(segment_ids):
    """Returns FlexAttention's mask, by which a token sees its own document up to itself."""

    def is_visible(row, head, query, key):
        return (segment_ids[row, query] == segment_ids[row, key]) & (key <= query)

    rows, length = segment_ids.shape
    return _create_block_mask(is_visible, rows, None, length, length, segment_ids.device)


def document_positions(segment_ids):
    places = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    is_first = segment_ids != segment_ids.roll(1, 1)
    return places - (places * is_first).cummax(1).values


class Norm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


def rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, eps = config.hidden, config.norm_eps
        self.heads = [config.heads, config.kv_heads, config.kv_heads]
        self.head_size = hidden // config.heads
        self.attention_norm, self.mlp_norm = Norm(hidden, eps), Norm(hidden, eps)
        self.qkv = nn.Linear(hidden, sum(self.heads) * self.head_size, bias=False)
        self.output = nn.Linear(hidden, hidden, bias=False)
        self.gate_and_up = nn.Linear(hidden, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, hidden, bias=False)

    def forward(self, x, cos, sin, mask):
        projected = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        query, key, value = projected.split(self.heads, 2)
        parts = rotated(query, cos, sin), rotated(key, cos, sin), value
        parts = [part.transpose(1, 2) for part in parts]
        if mask is None:
            mixed = functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
        else:
            mixed = flex_attention(*parts, block_mask=mask, enable_gqa=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, config, layers):
        super().__init__()
        shape = config.vocab_size, config.hidden
        self.tokens = nn.Embedding(*shape)
        self.head = self.tokens if config.tie_embeddings else nn.Embedding(*shape)
        self.blocks = nn.ModuleList(Block(config) for _ in range(layers))
        self.norm = Norm(config.hidden, config.norm_eps)
        angles = torch.outer(torch.arange(config.sequence_length), torch.tensor(config.frequencies))
        self.cos, self.sin = angles[:, None].cos(), angles[:, None].sin()
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=config.init_std)
        for block in self.blocks:
            block.compile(**OPTIONS)

    @compiled
    def loss(self, x, targets):
        logits = functional.linear(self.norm(x), self.head.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def forward(self, ids, targets, segment_ids=None):
        x, cos, sin, mask = self.tokens(ids).bfloat16(), self.cos, self.sin, None
        if segment_ids is not None:
            positions = document_positions(segment_ids)
            cos, sin, mask = cos[positions], sin[positions], document_mask(segment_ids)
        for block in self.blocks:
            x = block(x, cos, sin, mask)
        return self.loss(x, targets)


def build(job, shallow):
    model = Llama(job.model, 1 if shallow else job.model.layers)
    if job.side.startswith("torchao"):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        recipe = Float8LinearConfig.from_recipe_name("tensorwise")
        convert_to_float8_training(model.blocks, config=recipe)
    return model
