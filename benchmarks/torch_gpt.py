"""A GPT in PyTorch, which is compiled whole."""

from torch import nn
from torch.nn import functional

from torch_compiler import compiled


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, inner = config.hidden, config.mlp_width
        self.heads, self.attention_dropout = config.heads, config.attention_dropout
        self.attention_norm, self.mlp_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.output = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x):
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(
            *heads, dropout_p=self.attention_dropout, is_causal=True
        )
        x = x + self.dropout(self.output(mixed.transpose(1, 2).flatten(2)))
        inner = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.dropout(self.down(inner))


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tokens = nn.Embedding(-(-config.vocab_size // 128) * 128, config.hidden)
        self.positions = nn.Embedding(config.sequence_length, config.hidden)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.hidden)
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=config.init_std)

    def forward(self, ids, targets):
        x = self.norm(self.blocks(self.dropout(self.tokens(ids) + self.positions.weight)))
        logits = functional.linear(x, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build(job, shallow):
    return compiled(GPT(job.model))
