"""The Adam step alone, on bf16 weights and gradients, beside Optax, PyTorch and FlashOptim.

python benchmarks/adam_step.py [--out FILE] [--trees NAME...]

FlashOptim's rows need `pip install flashoptim flashoptim-jax`. A peer that fails gives its reason.
"""

import argparse
import concurrent.futures
import functools
import gc
import importlib.metadata
import json
import math
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from adam_variants import FLASHOPTIM, OPTAX, VARIANTS
from common import RESULTS, device_ms, wall_ms, write_results
from trees import TREES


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
    """The serialized program, the seconds taken to trace and compile it, and its temporaries."""
    variant, params = VARIANTS[name], [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in TREES[tree]]
    carry = jax.eval_shape(variant.init, params)
    jax.devices()
    start = time.perf_counter()
    step = jax.jit(variant.step, donate_argnums=0, keep_unused=True)
    compiled = step.lower(carry, params).compile()
    seconds = time.perf_counter() - start
    temporaries = compiled.memory_analysis().temp_size_in_bytes / 2**30
    program, _, _ = serialize_executable.serialize(compiled)
    return program, {"compile_s": seconds, "temporary_gib": temporaries}


@functools.cache
def load(program, carry_structure, grads_structure):
    """The pytree structures are found anew, since Flax's hold functions that cannot be pickled."""
    carry, grads = (x.unflatten([0] * x.num_leaves) for x in (carry_structure, grads_structure))
    inputs = jax.tree.structure(((carry, grads), {}))
    return serialize_executable.deserialize_and_load(program, inputs, carry_structure)


def measure(timer, program, init, params, grads):
    """The time of a step, and the bytes a parameter of the weights, gradients and state."""
    gc.collect()  # Or a Flax module in a reference cycle could keep the last row's arrays.
    carry = init([x.copy() for x in params])
    program = load(program, jax.tree.structure(carry), jax.tree.structure(grads))
    carry = jax.block_until_ready(program(carry, grads))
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
            programs[tree, name] = job.result()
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
    measured = {key: row for key, (_, row) in programs.items()}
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
            variant = VARIANTS.get(name, VARIANTS[OPTAX])
            row["times_optax"] = rows[variant.optax_row]["device_ms"] / row["device_ms"]
            if variant.step_row:
                row["of_steps_time"] = row["device_ms"] / rows[variant.step_row]["device_ms"]
            results[tree][name] = {key: round(value, 3) for key, value in row.items()}
    say("Did not run:", results["did_not_run"])
    write_results(arguments.out, results)


if __name__ == "__main__":
    main()
