"""The Adam step alone, on bf16 weights and gradients, beside Optax and PyTorch.

python benchmarks/adam_step.py [--out FILE]
"""

import argparse
import concurrent.futures
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import jaxmp
from common import RESULTS, device_ms, in_own_process, wall_ms, write_results
from trees import TREES

# The weight, its remainder and both moments are read and written; the gradient is read.
BYTES_A_PARAMETER = 2 * (2 + 2 + 4 + 4) + 2
SETTINGS = {"learning_rate": 1e-3, "b2": 0.95, "weight_decay": 0.1}


def in_place(**options):
    tx = jaxmp.adamw(**SETTINGS, **options)
    return tx.init, lambda carry, grads: tx.step(grads, carry[1], carry[0])


def through_updates(**options):
    tx = jaxmp.adamw(**SETTINGS, **options)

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
    "jaxmp step, Pallas": in_place(implementation="pallas"),
    "jaxmp step, XLA": in_place(implementation="xla"),
    "jaxmp update + apply_updates": through_updates(),
    "Optax on fp32 masters, with the bf16 copy": optax_on_masters(),
    "jaxmp step, Pallas, clipped": in_place(implementation="pallas", clip_norm=1.0),
    "jaxmp update + apply_updates, clipped": through_updates(clip_norm=1.0),
}


def random_arrays(shapes, seed):
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return [
        (0.02 * jax.random.normal(key, shape)).astype(jnp.bfloat16)
        for key, shape in zip(keys, shapes, strict=True)
    ]


def streaming_bytes_a_second():
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    x = scale(jax.random.normal(jax.random.key(0), (2**30,)))
    return 2 * x.nbytes / device_ms(scale, x.block_until_ready())[0] * 1e3


def start_compiling(pool, init, step, shapes):
    """A future of the program and of the seconds taken to trace, lower and compile it."""
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    carry = params, jax.eval_shape(init, params)
    start = time.perf_counter()
    lowered = jax.jit(step, donate_argnums=0, keep_unused=True).lower(carry, params)
    lowering = time.perf_counter() - start

    def finish():
        start = time.perf_counter()
        return lowered.compile(), lowering + time.perf_counter() - start

    return pool.submit(finish)


def measure(timer, program, init, shapes):
    params, grads = random_arrays(shapes, 0), random_arrays(shapes, 1)
    carry = jax.block_until_ready(program((params, init(params)), grads))
    return timer(lambda carry: program(carry, grads), carry)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "adam_step.json")
    out = parser.parse_args().out
    # Before JAX takes the GPU.
    pytorch = in_own_process(Path(__file__).with_name("torch_adam.py"))
    with concurrent.futures.ThreadPoolExecutor(len(TREES) * len(VARIANTS)) as pool:
        jobs = {
            (tree, name): start_compiling(pool, *VARIANTS[name], TREES[tree])
            for tree in reversed(TREES)
            for name in VARIANTS
        }
    measured = {key: {"compile_s": job.result()[1]} for key, job in jobs.items()}
    # Every wall time comes first: once the profiler has run, launches stay slower.
    for column, timer in (("wall_ms", wall_ms), ("device_ms", device_ms)):
        for (tree, name), job in jobs.items():
            program, init = job.result()[0], VARIANTS[name][0]
            measured[tree, name][column] = measure(timer, program, init, TREES[tree])
    rate = streaming_bytes_a_second()
    results = {"torch": pytorch["version"], "streaming_tb_s": round(rate / 1e12, 3)}
    for tree, shapes in TREES.items():
        floor = BYTES_A_PARAMETER * sum(map(math.prod, shapes)) / rate * 1e3
        rows = {name: measured[tree, name] for name in VARIANTS}
        results[tree] = {"floor_ms": round(floor, 3)}
        for name, row in (rows | pytorch[tree]).items():
            row["share_of_floor"] = floor / row["device_ms"]
            results[tree][name] = {key: round(value, 3) for key, value in row.items()}
            print(tree, name, results[tree][name], flush=True)
    write_results(out, results)


if __name__ == "__main__":
    main()
