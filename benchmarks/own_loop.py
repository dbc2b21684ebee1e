"""The loop of examples/own_transformer.py on one GPU, with optax.adamw and with jaxmp.adamw.

python benchmarks/own_loop.py [--out FILE] [--only NAME...]

Each optimizer trains the same model from the same weights, on the same bytes of Python's standard
library, in a process of its own. Every row computes in bf16, clips, and averages the weights.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import os
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmp
from common import RESULTS, peak_gib, write_results
from jaxmp.data.sources import find_sources
from turns import in_turns, wait_for_turn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from own_transformer import ADAMW, Config, Loop, batch_of

WITH_OPTAX = {"adamw": optax.adamw, "weights_to_average": lambda params, _: params}
INT8 = functools.partial(ADAMW, mu_dtype=jnp.int8, nu_dtype=jnp.int8)
ROWS = {
    "optax, fp32 weights": WITH_OPTAX | {"param_dtype": jnp.float32},
    "jaxmp, bf16 weights": {},
    "jaxmp, bf16 weights, int8 moments": {"adamw": INT8},
    "optax, bf16 weights": WITH_OPTAX,
    "jaxmp, fp32 weights": WITH_OPTAX | {"param_dtype": jnp.float32, "adamw": ADAMW},
}
SIZES = "layers", "width", "length", "batch", "steps", "learning_rate"
WINDOW = 5
"""The host waits for the device after this many steps, and each such window is timed."""
HELD_OUT_BATCHES = 4


def library_text():
    """Returns text to train on, and the text of every 20th file to validate on."""
    files = [file.read_bytes() for file in find_sources([]).texts]
    parts = [x for n, x in enumerate(files) if n % 20], files[::20]
    return [np.frombuffer(b"".join(part), np.uint8) for part in parts]


def measure(config):
    loop, (text, held_out) = Loop(config), library_text()
    batches = [batch_of(text, config, number) for number in range(config.steps)]
    validation = [batch_of(held_out, config, number) for number in range(HELD_OUT_BATCHES)]
    abstract, start = loop.abstract_state, time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        init = pool.submit(loop.init.lower().compile)
        step = loop.step.lower(abstract, batches[0]).compile()
        evaluate = loop.loss.lower(abstract["optimizer"]["average"], batches[0]).compile()
    compile_s = time.perf_counter() - start
    wait_for_turn()

    state, losses, times = jax.block_until_ready(init.result()()), [], []
    for first in range(0, config.steps, WINDOW):
        window, start = batches[first : first + WINDOW], time.perf_counter()
        for ids in window:
            state, loss = step(state, ids)
            losses.append(loss)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / len(window) * 1e3)
    peak = round(peak_gib(), 2) if jax.default_backend() == "gpu" else None
    losses, average = list(map(float, losses)), state["optimizer"]["average"]
    return {
        "step_ms": round(statistics.median(times[1:]), 2),
        "peak_gib": peak,
        "state_gib": round(sum(x.nbytes for x in jax.tree.leaves(state)) / 2**30, 2),
        "temporary_gib": round(step.memory_analysis().temp_size_in_bytes / 2**30, 2),
        "final_loss": round(statistics.mean(losses[-10:]), 4),
        "held_out_loss_of_average": round(
            statistics.mean(float(evaluate(average, ids)) for ids in validation), 4
        ),
        "parameters": sum(x.size for x in jax.tree.leaves(state["params"])),
        "pallas_kernel": "mosaic_gpu" in step.as_text(),
        "compile_s": round(compile_s, 1),
        "losses": [round(loss, 4) for loss in losses],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "own_loop.json")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--print", choices=ROWS, help="print one row's result")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    arguments = parser.parse_args()
    if arguments.steps < 2 * WINDOW:
        parser.error(f"The first {WINDOW} steps are not timed. Use {2 * WINDOW} steps or more.")
    sizes = {name: getattr(arguments, name) for name in SIZES}
    if arguments.print:
        attention = "cudnn" if jax.default_backend() == "gpu" else "xla"
        config = dataclasses.replace(Config(**sizes, attention=attention), **ROWS[arguments.print])
        with jax.set_mesh(jaxmp.make_mesh(axis_types=jax.sharding.AxisType.Auto)):
            print(json.dumps(measure(config)))
        return

    # This process only names the device, and must leave its memory to the rows.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    rows = {}
    for name, row in in_turns(
        {name: [__file__, "--print", name, *flags] for name in arguments.only}
    ):
        rows[name] = row
        print(name, {key: x for key, x in row.items() if key != "losses"}, flush=True)
        write_results(arguments.out, {"settings": sizes, "rows": rows})


if __name__ == "__main__":
    main()
