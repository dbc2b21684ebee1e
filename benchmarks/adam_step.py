"""The Adam step alone, on bf16 weights and gradients, beside Optax, PyTorch and FlashOptim.

python benchmarks/adam_step.py [--out FILE] [--trees NAME...]

FlashOptim's rows need `pip install flashoptim flashoptim-jax`. A peer that fails gives its reason.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import json
import math
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental import serialize_executable

import jaxmp
from common import RESULTS, device_ms, wall_ms, write_results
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


def through_updates(**options):
    tx = jaxmp.adamw(**SETTINGS, **options)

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
    FLASHOPTIM: flashoptim(),
    "jaxmp update + apply_updates": through_updates(),
    "jaxmp update + apply_updates, clipped": through_updates(clip_norm=1.0),
    "jaxmp step, XLA": in_place(implementation="xla"),
    "jaxmp step, Pallas": in_place(implementation="pallas"),
    "jaxmp step, Pallas, clipped": in_place(implementation="pallas", clip_norm=1.0),
    **{
        f"jaxmp step, Pallas, {moments} moments": in_place(moments, implementation="pallas")
        for moments in ("bf16", "fp16", "int8")
    },
    OPTAX: optax_on_masters(),
}


def random_arrays(shapes, seed):
    """Pieces of one array, so that little is compiled."""
    largest = max(map(math.prod, shapes))
    flat = 0.02 * jax.random.normal(jax.random.key(seed), (largest + len(shapes),), jnp.bfloat16)
    return [
        jax.lax.dynamic_slice_in_dim(flat, start, math.prod(shape)).reshape(shape)
        for start, shape in enumerate(shapes)
    ]


def streaming_bytes_a_second():
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    x = scale(jax.random.normal(jax.random.key(0), (2**30,)))
    return 2 * x.nbytes / device_ms(scale, x.block_until_ready())[0] * 1e3


def compile_step(tree, name):
    """The serialized program, and the seconds taken to trace, lower and compile it."""
    variant, params = VARIANTS[name], [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in TREES[tree]]
    carry = params, jax.eval_shape(variant.init, params)
    jax.devices()
    start = time.perf_counter()
    step = jax.jit(variant.step, donate_argnums=0, keep_unused=True)
    compiled = step.lower(carry, params).compile()
    seconds = time.perf_counter() - start
    return serialize_executable.serialize(compiled), seconds


def measure(timer, program, init, params, grads):
    """The time of a step, and the bytes a parameter of the weights, gradients and state."""
    params = [x.copy() for x in params]
    carry = jax.block_until_ready(program((params, init(params)), grads))
    held = sum(x.nbytes for x in jax.tree.leaves((carry, grads))) / sum(x.size for x in grads)
    return timer(lambda carry: program(carry, grads), carry)[0], held


def compile_all(trees, say):
    """The programs by tree and variant, and the reason for each peer that has none."""
    # In processes, since tracing and lowering hold Python's lock.
    with concurrent.futures.ProcessPoolExecutor(
        min(os.cpu_count(), len(VARIANTS) + 2), multiprocessing.get_context("spawn")
    ) as pool:
        keys = [(tree, name) for tree in trees for name in VARIANTS]
        jobs = {key: pool.submit(compile_step, *key) for key in keys}
        for key, job in jobs.items():
            job.add_done_callback(lambda _, key=key: say("compiled", *key))
    programs, failures = {}, {}
    for (tree, name), job in jobs.items():
        if name == FLASHOPTIM and (error := job.exception()):
            failures[name] = f"{type(error).__name__}: {error}"[:300]
        else:
            program, seconds = job.result()
            programs[tree, name] = serialize_executable.deserialize_and_load(*program), seconds
    return programs, failures


def installed(*names):
    found = {x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    return {name: found.get(name) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "adam_step.json")
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(reversed(TREES)))
    arguments, start = parser.parse_args(), time.perf_counter()

    def say(*text):
        print(f"{time.perf_counter() - start:3.0f} s:", *text, flush=True)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # PyTorch warms up while JAX compiles, and measures once its input is closed.
    command = [sys.executable, Path(__file__).with_name("torch_adam.py"), *arguments.trees]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        programs, failures = compile_all(arguments.trees, say)
        output, _ = peer.communicate()
    if peer.returncode:
        raise SystemExit("torch_adam.py failed. This benchmark needs PyTorch and an NVIDIA GPU.")
    pytorch = json.loads(output.splitlines()[-1])
    say(pytorch)

    arrays = {tree: [random_arrays(TREES[tree], n) for n in (0, 1)] for tree in arguments.trees}
    measured = {key: {"compile_s": seconds} for key, (_, seconds) in programs.items()}
    # Every wall time comes first: once the profiler has run, launches stay slower.
    for column, timer in (("wall_ms", wall_ms), ("device_ms", device_ms)):
        for (tree, name), (program, _) in programs.items():
            row, variant = measured[tree, name], VARIANTS[name]
            row[column], held = measure(timer, program, variant.init, *arrays[tree])
            row |= {"bytes_a_parameter": held, "bytes_moved": 2 * held - 2 + variant.more_bytes}
            say(f"{tree}, {name}: {column} {row[column]:.3f}, {held:.3f} bytes")
    rate = streaming_bytes_a_second()
    results = {
        **installed("torch", "flashoptim", "flashoptim-jax"),
        "streaming_tb_s": round(rate / 1e12, 3),
        "did_not_run": failures | pytorch["did_not_run"],
    }
    for tree in arguments.trees:
        rows = {name: row for (of, name), row in measured.items() if of == tree} | pytorch[tree]
        results[tree] = {}
        for name, row in rows.items():
            row["floor_ms"] = row["bytes_moved"] * sum(map(math.prod, TREES[tree])) / rate * 1e3
            row["share_of_floor"] = row["floor_ms"] / row["device_ms"]
            row["times_optax"] = rows[OPTAX]["device_ms"] / row["device_ms"]
            results[tree][name] = {key: round(value, 3) for key, value in row.items()}
    say("Did not run:", results["did_not_run"])
    write_results(arguments.out, results)


if __name__ == "__main__":
    main()
