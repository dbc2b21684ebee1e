"""The Adam step alone, on bf16 weights and gradients, beside Optax, PyTorch and FlashOptim.

python benchmarks/adam_step.py [--out FILE]

FlashOptim's rows need `pip install flashoptim flashoptim-jax`. A peer that fails gives its reason.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxmp
from common import RESULTS, device_ms, in_own_process, wall_ms, write_results
from trees import TREES

SETTINGS = {"learning_rate": 1e-3, "b2": 0.95, "weight_decay": 0.1}
OPTAX, FLASHOPTIM = "Optax on fp32 masters, with the bf16 copy", "FlashOptim for JAX"


class Variant(NamedTuple):
    init: Callable
    step: Callable
    """From `(params, state)` and the gradients to the next pair."""
    more_bytes: int = 0
    """A parameter, beyond reading the gradient and reading and writing all else once."""


def in_place(moments="fp32", **options):
    tx = jaxmp.adamw(**SETTINGS, mu_dtype=moments, nu_dtype=moments, **options)

    def step(carry, grads):
        return tx.step(grads, carry[1], carry[0])

    return Variant(tx.init, step, 2 * ("clip_norm" in options))


def through_updates(moments="fp32", **options):
    tx = jaxmp.adamw(**SETTINGS, mu_dtype=moments, nu_dtype=moments, **options)

    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return Variant(tx.init, step, 2 * ("clip_norm" in options))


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

    return Variant(init, step, -2)  # The bf16 copy is never read.


def flashoptim():
    @functools.cache
    def tx():
        return importlib.import_module("flashoptim_jax").flash_adamw(**SETTINGS)

    return Variant(lambda params: tx().init(params), lambda carry, grads: tx().step(*carry, grads))


# The slowest to compile come first.
VARIANTS = {
    "jaxmp update + apply_updates, int8 moments": through_updates("int8"),
    "jaxmp update + apply_updates": through_updates(),
    "jaxmp update + apply_updates, clipped": through_updates(clip_norm=1.0),
    "jaxmp step, XLA": in_place(implementation="xla"),
    FLASHOPTIM: flashoptim(),
    "jaxmp step, Pallas": in_place(implementation="pallas"),
    "jaxmp step, Pallas, clipped": in_place(implementation="pallas", clip_norm=1.0),
    **{
        f"jaxmp step, Pallas, {moments} moments": in_place(moments, implementation="pallas")
        for moments in ("bf16", "fp16", "int8")
    },
    OPTAX: optax_on_masters(),
}


def random_arrays(shapes, seed):
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    draw = jax.jit(
        lambda key, n: (0.02 * jax.random.normal(key, n)).astype(jnp.bfloat16), static_argnums=1
    )
    return [draw(key, shape) for key, shape in zip(keys, shapes, strict=True)]


def streaming_bytes_a_second():
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    x = scale(jax.random.normal(jax.random.key(0), (2**30,)))
    return 2 * x.nbytes / device_ms(scale, x.block_until_ready())[0] * 1e3


def start_compiling(pool, variant, shapes):
    """A future of the program and of the seconds taken to trace, lower and compile it."""
    params = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    carry = params, jax.eval_shape(variant.init, params)
    start = time.perf_counter()
    lowered = jax.jit(variant.step, donate_argnums=0, keep_unused=True).lower(carry, params)
    lowering = time.perf_counter() - start

    def finish():
        start = time.perf_counter()
        return lowered.compile(), lowering + time.perf_counter() - start

    return pool.submit(finish)


def measure(timer, program, init, params, grads):
    """The time of a step, and the bytes a parameter of the weights, gradients and state."""
    params = [x.copy() for x in params]
    carry = jax.block_until_ready(program((params, init(params)), grads))
    held = sum(x.nbytes for x in jax.tree.leaves((carry, grads))) / sum(x.size for x in grads)
    return timer(lambda carry: program(carry, grads), carry)[0], held


def compile_all(pool):
    """The programs by tree and variant, and the reason for each peer that has none."""
    jobs, failures = {}, {}
    for tree in reversed(TREES):
        for name, variant in VARIANTS.items():
            try:
                jobs[tree, name] = start_compiling(pool, variant, TREES[tree])
            except Exception as error:
                if name != FLASHOPTIM:
                    raise
                failures[name] = f"{type(error).__name__}: {error}"[:300]
    for (tree, name), job in list(jobs.items()):
        if name == FLASHOPTIM and (error := job.exception()):
            failures[name] = f"{type(error).__name__}: {error}"[:300]
            del jobs[tree, name]
    return {key: job.result() for key, job in jobs.items()}, failures


def installed(*names):
    found = {x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    return {name: found.get(name) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "adam_step.json")
    out = parser.parse_args().out
    # PyTorch has the GPU, and half of its memory, while JAX compiles.
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
    with concurrent.futures.ThreadPoolExecutor(len(TREES) * len(VARIANTS) + 1) as pool:
        peer = pool.submit(in_own_process, Path(__file__).with_name("torch_adam.py"))
        programs, failures = compile_all(pool)
    pytorch = peer.result()
    arrays = {
        tree: [random_arrays(shapes, seed) for seed in (0, 1)] for tree, shapes in TREES.items()
    }
    measured = {key: {"compile_s": seconds} for key, (_, seconds) in programs.items()}
    # Every wall time comes first: once the profiler has run, launches stay slower.
    for column, timer in (("wall_ms", wall_ms), ("device_ms", device_ms)):
        for (tree, name), (program, _) in programs.items():
            row, variant = measured[tree, name], VARIANTS[name]
            row[column], held = measure(timer, program, variant.init, *arrays[tree])
            row |= {"bytes_a_parameter": held, "bytes_moved": 2 * held - 2 + variant.more_bytes}
    rate = streaming_bytes_a_second()
    results = {
        **installed("torch", "flashoptim", "flashoptim-jax"),
        "streaming_tb_s": round(rate / 1e12, 3),
        "did_not_run": failures | pytorch["did_not_run"],
    }
    for tree, shapes in TREES.items():
        rows = {name: row for (of, name), row in measured.items() if of == tree} | pytorch[tree]
        results[tree] = {}
        for name, row in rows.items():
            row["floor_ms"] = row["bytes_moved"] * sum(map(math.prod, shapes)) / rate * 1e3
            row["share_of_floor"] = row["floor_ms"] / row["device_ms"]
            row["times_optax"] = rows[OPTAX]["device_ms"] / row["device_ms"]
            results[tree][name] = {key: round(value, 3) for key, value in row.items()}
            print(tree, name, results[tree][name], flush=True)
    print("Did not run:", results["did_not_run"])
    write_results(out, results)


if __name__ == "__main__":
    main()
