"""The Adam step alone, on bf16 weights and gradients, beside Optax and PyTorch.

python benchmarks/adam_step.py [--out FILE]
"""

import argparse
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import jaxmp
from common import RESULTS, in_own_process, kernel_ms, wall_ms, write_results
from trees import TREES

# The weight, its remainder and both moments are read and written; the gradient is read.
BYTES_A_PARAMETER = 2 * (2 + 2 + 4 + 4) + 2
SETTINGS = {"learning_rate": 1e-3, "b2": 0.95, "weight_decay": 0.1}


def in_place(implementation):
    tx = jaxmp.adamw(**SETTINGS, implementation=implementation)
    return tx.init, lambda carry, grads: tx.step(grads, carry[1], carry[0])


def through_updates():
    tx = jaxmp.adamw(**SETTINGS)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return tx.init, step


def optax_on_masters():
    tx = optax.adamw(**SETTINGS)

    def init(params):
        masters = optax.tree.cast(params, jnp.float32)
        return masters, tx.init(masters)

    def step(carry, grads):
        masters, state = carry[1]
        updates, state = tx.update(optax.tree.cast(grads, jnp.float32), state, masters)
        masters = optax.apply_updates(masters, updates)
        return optax.tree.cast(masters, jnp.bfloat16), (masters, state)

    return init, step


VARIANTS = {
    "jaxmp step, Pallas": in_place("pallas"),
    "jaxmp step, XLA": in_place("xla"),
    "jaxmp update + apply_updates": through_updates(),
    "Optax on fp32 masters, with the bf16 copy": optax_on_masters(),
}


def random_arrays(shapes, seed):
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [
        0.02 * jax.random.normal(key, shape, jnp.bfloat16)
        for key, shape in zip(keys, shapes, strict=True)
    ]


def streaming_bytes_a_second():
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    x = scale(jax.random.normal(jax.random.key(0), (2**30,)))
    return 2 * x.nbytes / sum(kernel_ms(scale, x.block_until_ready())[0].values()) * 1e3


def measure(init, step, shapes):
    params, grads = random_arrays(shapes, 0), random_arrays(shapes, 1)
    carry = jax.block_until_ready((params, init(params)))
    start = time.perf_counter()
    jitted = jax.jit(step, donate_argnums=0, keep_unused=True)
    carry = jax.block_until_ready(jitted(carry, grads))
    compile_s = time.perf_counter() - start
    wall, carry = wall_ms(lambda carry: jitted(carry, grads), carry)
    kernels, _ = kernel_ms(lambda carry: jitted(carry, grads), carry)
    return {"device_ms": sum(kernels.values()), "wall_ms": wall, "compile_s": compile_s}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "adam_step.json")
    out = parser.parse_args().out
    pytorch = in_own_process(Path(__file__).with_name("torch_adam.py"))  # Before JAX takes the GPU.
    rate = streaming_bytes_a_second()
    results = {"torch": pytorch["version"], "streaming_tb_s": round(rate / 1e12, 3)}
    for tree, shapes in TREES.items():
        floor = BYTES_A_PARAMETER * sum(map(math.prod, shapes)) / rate * 1e3
        rows = {name: measure(*variant, shapes) for name, variant in VARIANTS.items()}
        results[tree] = {"floor_ms": round(floor, 3)}
        for name, row in (rows | pytorch[tree]).items():
            row["share_of_floor"] = floor / row["device_ms"]
            results[tree][name] = {key: round(value, 3) for key, value in row.items()}
            print(tree, name, results[tree][name], flush=True)
    write_results(out, results)


if __name__ == "__main__":
    main()
