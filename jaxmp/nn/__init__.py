"""These Flax NNX layers carry a precision `Policy` and a tensor-parallel layout."""

from jaxmp.nn.attention import CrossAttention, SelfAttention
from jaxmp.nn.block import Block, TransformerBlock
from jaxmp.nn.dropout import dropout, fold_keys, sample_keys
from jaxmp.nn.embedding import Embedding
from jaxmp.nn.head import head_loss
from jaxmp.nn.kernels import use_kernels
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.nn.loss import cross_entropy
from jaxmp.nn.mlp import MLP
from jaxmp.nn.norm import LayerNorm, RMSNorm
from jaxmp.nn.relative_bias import RelativePositionBias
from jaxmp.nn.rotary import Rotary
from jaxmp.nn.staged import StagedModel
from jaxmp.parallel.collectives import gather_columns, gather_positions, own_positions, tensor_sum
from jaxmp.parallel.weight import Weight

__all__ = [
    "MLP",
    "Block",
    "CrossAttention",
    "Embedding",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "RelativePositionBias",
    "Rotary",
    "SelfAttention",
    "StagedModel",
    "TransformerBlock",
    "Weight",
    "cross_entropy",
    "dropout",
    "fold_keys",
    "gather_columns",
    "gather_positions",
    "head_loss",
    "own_positions",
    "project_columns",
    "sample_keys",
    "tensor_sum",
    "use_kernels",
]
