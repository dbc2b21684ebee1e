"""Random trees, independent answers, and readers of compiled programs."""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding

import jaxmp

f32, bf16, f16 = jnp.float32, jnp.bfloat16, jnp.float16
PEERS = Path(__file__).parent / "fixtures/peers"
"""Files that transformers, tokenizers and megatron-core wrote."""


def random_tree(shapes, dtype, seed=0, scale=1.0):
    generator = np.random.default_rng(seed)
    return {
        name: jnp.asarray(np.asarray(scale * generator.normal(size=shape)).astype(dtype))
        for name, shape in shapes.items()
    }


def cast(tree, dtype):
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x).astype(dtype)), tree)


def as_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def assert_same_bits(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(*(x.reshape(-1).view(f"u{x.itemsize}") for x in (a, b)))


def assert_close(actual, expected, tolerance):
    """Each leaf is within `tolerance` of its expected value, relative to the largest element."""
    actual, expected = jax.tree.leaves(as_float64(actual)), jax.tree.leaves(as_float64(expected))
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        largest = np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=False)


def adam_float64(w, grads, lr, b1=0.9, b2=0.999, eps=1e-8, decay=0.0, decoupled=True):
    """The textbook steps on one array. Returns the weight and both moments."""
    w, mu, nu = as_float64(w), 0.0, 0.0
    for t, g in enumerate(as_float64(list(grads)), 1):
        g = g if decoupled else g + decay * w
        mu, nu = b1 * mu + (1 - b1) * g, b2 * nu + (1 - b2) * g * g
        direction = mu / (1 - b1**t) / (np.sqrt(nu / (1 - b2**t)) + eps)
        w = w - lr * (direction + decay * w * decoupled)
    return w, mu, nu


def via_updates(tx):
    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def run(tx, params, gradients, step=None):
    """Takes a jitted step for each gradient, through `update` unless `step` is given."""
    state, step = tx.init(params), jax.jit(step or via_updates(tx))
    for grads in gradients:
        params, state = step(grads, state, params)
    return params, state


def mesh_of(kind=AxisType.Explicit, **sizes):
    count = int(np.prod(list(sizes.values())))
    return jax.make_mesh(
        tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices()[:count]
    )


def put(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def bytes_on_one_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree) if x.ndim)


class Collective(NamedTuple):
    kind: str
    dtype: str
    size: int
    in_loop: bool


def collectives(compiled):
    """Every result of every collective in a compiled program."""
    found, in_entry = [], False
    kinds = "all-reduce|reduce-scatter|all-gather|all-to-all|collective-permute"
    for line in compiled.as_text().splitlines():
        if line.startswith(("ENTRY", "%")):
            in_entry = line.startswith("ENTRY")
        if match := re.search(rf"= (.*?) ({kinds})(-start)?\(", line):
            for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", match[1]):
                size = int(np.prod([int(n) for n in shape.split(",") if n]))
                found.append(Collective(match[2], dtype, size, not in_entry))
    return found


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def sequences_of(dataset):
    return [dataset[slice(*dataset.span(number))] for number in range(dataset.sequences)]


def wrapped_adamw(learning_rate, **options):
    return jaxmp.with_master_weights(optax.adamw(learning_rate), **options)
