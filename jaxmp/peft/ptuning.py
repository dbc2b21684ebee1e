"""P-tuning (Liu et al., 2021) trains a prompt encoder that makes virtual tokens."""

import dataclasses
import typing
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn import initializers
from jaxmp.nn.linear import WideLinear
from jaxmp.nn.prompt import Prompt
from jaxmp.peft.method import Method
from jaxmp.policy import Policy
from jaxmp.utils.ranges import Count, Width

Encoder = Literal["embedding", "mlp", "lstm"]

_LSTM_LAYERS = 2


@dataclasses.dataclass(frozen=True)
class PTuning(Method):
    """Prepends virtual tokens to the input, which in an encoder-decoder is the encoder's."""

    kind = "ptuning"

    tokens: Count = 16
    """Number of virtual tokens. Each takes a position of the sequence."""
    encoder: Encoder = "mlp"
    """Train the tokens directly (embedding), through an MLP, or through an LSTM and an MLP."""
    width: Width = 256
    """Hidden size of the MLP and the LSTM."""

    def check(self) -> None:
        super().check()
        if self.encoder not in (known := typing.get_args(Encoder)):
            raise ValueError(f"Unknown ptuning.encoder {self.encoder!r}. Use {', '.join(known)}.")

    def check_fit(self, model: LanguageModel) -> None:
        super().check_fit(model)
        config = model.config
        if config.positions is not None and self.tokens >= config.positions:
            raise ValueError(
                f"ptuning.tokens is {self.tokens}, which leaves none of the model's "
                f"{config.positions} positions for text. Use fewer."
            )

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        config, policy = model.config, model.policy
        encoder = PromptEncoder(self, config.hidden, config.init_std, policy, rngs)
        model.prompt = Prompt(encoder, policy=policy)


class PromptEncoder(nnx.Module):
    """Returns (tokens, hidden) embeddings, whose initial deviation is about `std` or less."""

    def __init__(
        self, method: PTuning, hidden: int, std: float, policy: Policy, rngs: nnx.Rngs
    ) -> None:
        self.lstm, self.mlp = nnx.List[Any](), nnx.List[Any]()
        width, is_direct = method.width, method.encoder == "embedding"
        shape = method.tokens, hidden if is_direct else width
        self.embedding = initializers.normal(rngs.params(), shape, std if is_direct else 1, policy)
        inputs = width
        for _ in range(_LSTM_LAYERS if method.encoder == "lstm" else 0):
            self.lstm.append(nnx.List(LSTM(inputs, width, policy, rngs) for _ in range(2)))
            inputs = 2 * width
        if not is_direct:
            self.mlp.append(_linear(inputs, width, policy, rngs))
            self.mlp.append(_linear(width, hidden, policy, rngs, std))

    def __call__(self) -> jax.Array:
        x = self.embedding.read(jnp.float32)
        for forward, backward in self.lstm:
            x = jnp.concatenate([forward(x), backward(x[::-1])[::-1]], -1)
        for number, layer in enumerate(self.mlp):
            x = layer(jax.nn.relu(x) if number else x)
        return x


class LSTM(nnx.Module):
    """Maps (tokens, inputs) to (tokens, width) in one direction. Gates and cell are in fp32."""

    def __init__(self, inputs: int, width: int, policy: Policy, rngs: nnx.Rngs) -> None:
        self.input = _linear(inputs, 4 * width, policy, rngs)
        self.recurrent = _linear(width, 4 * width, policy, rngs, bias=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        def advance(carry: Any, input_gates: jax.Array) -> Any:
            output, cell = carry
            gates = input_gates + self.recurrent(output).astype(jnp.float32)
            i, f, g, o = jnp.split(gates, 4)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
            output = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (output, cell), output

        gates = self.input(x).astype(jnp.float32)
        start = jnp.zeros_like(gates[0, : gates.shape[1] // 4])
        return lax.scan(advance, (start, start), gates)[1]


def _linear(
    inputs: int, outputs: int, policy: Policy, rngs: nnx.Rngs, gain: float = 1, *, bias: bool = True
) -> nn.Linear:
    std = gain * inputs**-0.5
    return WideLinear(inputs, outputs, policy=policy, rngs=rngs, bias=bias, init_std=std)
