"""The Muon step alone, on llama-1b's parameters, beside Optax's and PyTorch's.

python benchmarks/muon_step.py [--out FILE]

Every side gives the blocks' matrices to Muon and the rest to AdamW, takes fp32 gradients, and ends
with new bf16 weights. `error` is the distance of one update from the same iteration in float64.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmp
from adam_step import random_arrays
from common import RESULTS, device_ms, kernel_ms, wall_ms, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.plan.abstract_run import model_of

OPTIONS = {"weight_decay": 0.1, "adam_weight_decay": 0.1, "consistent_rms": 0.2}
DIMENSIONS = {"matrices": optax.contrib.MuonDimensionNumbers(), "others": None}
OPTAX = "Optax on fp32 masters"
# Each has its optimizer, and the matmul precision under which it is traced.
SIDES = {
    "jaxmp": (jaxmp.muon, None),
    "jaxmp, ns_dtype bf16": (functools.partial(jaxmp.muon, ns_dtype="bf16"), None),
    OPTAX: (optax.contrib.muon, None),
    f"{OPTAX}, bf16 matmuls": (optax.contrib.muon, "BF16_BF16_F32"),
}


def llama_shapes():
    shapes = {"matrices": [], "others": []}
    for path, x in nnx.to_flat_state(nnx.state(model_of(parse_train(["llama-1b"])), nnx.Param)):
        shapes["matrices" if path[0] == "blocks" and len(x.shape) == 2 else "others"].append(
            x.shape
        )
    return shapes


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def compile_step(name, params):
    """Returns a function that makes the carry from bf16 weights, and the compiled step."""
    make, precision = SIDES[name]
    tx = make(1e-3, muon_weight_dimension_numbers=DIMENSIONS, **OPTIONS)

    def init(params):
        if OPTAX not in name:
            return params, tx.init(params)
        masters = cast(params, jnp.float32)
        return params, masters, tx.init(masters)

    def step(carry, grads):
        if OPTAX not in name:
            return tx.step(grads, carry[1], carry[0])
        updates, state = tx.update(grads, carry[2], carry[1])
        masters = optax.apply_updates(carry[1], updates)
        return cast(masters, jnp.bfloat16), masters, state

    arguments = jax.eval_shape(lambda x: (init(x), cast(x, jnp.float32)), params)
    with jax.default_matmul_precision(precision):
        return init, jax.jit(step, donate_argnums=0, keep_unused=True).lower(*arguments).compile()


def gradient_and_update():
    """Returns a gradient whose singular values span a factor of 1,000, and its float64 update."""
    gradient = np.random.default_rng(0).normal(size=(2048, 2048)) * np.geomspace(1, 1e-3, 2048)
    gradient = gradient.astype(np.float32)
    x = gradient / np.linalg.norm(gradient.astype(np.float64))
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return gradient, -x


def update_of(name, gradient):
    make, precision = SIDES[name]
    tx, zeros = make(1.0), jnp.zeros_like(gradient)
    with jax.default_matmul_precision(precision):
        return np.asarray(jax.jit(tx.update)(gradient, tx.init(zeros), zeros)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "muon_step.json")
    out, shapes = parser.parse_args().out, llama_shapes()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    gradient, exact = gradient_and_update()
    abstract = {k: [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in v] for k, v in shapes.items()}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "shapes.json").write_text(json.dumps(shapes))
        np.save(Path(folder, "gradient.npy"), gradient)
        command = [sys.executable, Path(__file__).with_name("torch_muon.py"), folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                programs = list(pool.map(lambda name: compile_step(name, abstract), SIDES))
            output, _ = peer.communicate()
        if peer.returncode:
            raise SystemExit("torch_muon.py failed. It needs PyTorch and an NVIDIA GPU.")
        pytorch, theirs = json.loads(output.splitlines()[-1]), np.load(Path(folder, "update.npy"))

    rows = {name: {} for name in SIDES}
    params, grads = ({k: random_arrays(v, n) for k, v in shapes.items()} for n in (0, 1))
    grads = cast(grads, jnp.float32)
    # Every wall time comes first: once the profiler has run, launches stay slower.
    for column, timer in (("wall_ms", wall_ms), ("device_ms", device_ms)):
        for row, (init, step) in zip(rows.values(), programs, strict=True):
            carry = init(jax.tree.map(jnp.copy, params))
            row["state_gib"] = sum(x.nbytes for x in jax.tree.leaves(carry)) / 2**30
            row["temporary_gib"] = step.memory_analysis().temp_size_in_bytes / 2**30
            row[column], carry = timer(lambda carry, step=step: step(carry, grads), carry)
            del carry
    init, step = programs[0]
    for kernel, ms in kernel_ms(lambda carry: step(carry, grads), init(params))[0].most_common(12):
        print(f"{ms:7.2f} ms  {kernel}")

    updates = {name: update_of(name, gradient) for name in SIDES} | dict.fromkeys(pytorch, theirs)
    for name, row in (rows := rows | pytorch).items():
        row["times_optax"] = rows[OPTAX]["wall_ms"] / row["wall_ms"]
        row["error"] = np.linalg.norm(updates[name] - exact) / np.linalg.norm(exact)
    rows = {name: {k: float(f"{x:.4g}") for k, x in row.items()} for name, row in rows.items()}
    print(json.dumps(rows, indent=1))
    write_results(out, {"torch": importlib.metadata.version("torch"), **rows})


if __name__ == "__main__":
    main()
