"""A training step: `jaxmp train` beside PyTorch and plain JAX with Optax, on the same batches.

python benchmarks/train_step.py [--out FILE] [--rows PATTERN...]

workloads.py lists the rows. Each has its own process. They compile side by side, and take turns on
the GPU. Rows that --rows leaves out stay in the file as they are.
"""

import argparse
import dataclasses
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import plain_gpt
from common import RESULTS, TimedTrainer, peak_gib, stored_rows, wall_ms, write_results
from jaxmp.config.schedule import make_schedule
from jaxmp.data.batches import Batches
from jaxmp.engine.state import bytes_per_device
from jaxmp.tasks.registry import open_tasks
from jaxmp.trainer import gpu_memory
from turns import finish, in_turns, start_timing, wait_for_turn
from workloads import (
    JAXMP,
    PLAIN,
    ROUNDS,
    ROWS,
    SLOW_TO_COMPILE,
    WHOLE_GPU,
    configured,
    matching,
    peer_of,
)

TORCH_STEP = Path(__file__).with_name("torch_step.py")


def tokens_a_step(config):
    return config.global_batch * sum(config.model.lengths)


def median_of_rounds(values):
    return statistics.median(float(x.mean()) for x in np.array_split(values, ROUNDS)[1:])


def through_the_trainer(config, compile_only):
    trainer = TimedTrainer(config)
    if compile_only:
        trainer.when_compiled = lambda: finish({})
    rows, state = trainer.rows(), trainer.abstract_state()
    if skipped := sum(row["skipped"] for row in rows):
        raise SystemExit(f"{skipped} steps were skipped, so the time does not count.")
    times = [tokens_a_step(config) / row["tokens_per_second"] * 1e3 for row in rows]
    return {
        "step_ms": median_of_rounds(times),
        "peak_gib": peak_gib(),
        "mfu": median_of_rounds([row["mfu"] for row in rows]) if "mfu" in rows[0] else None,
        "state_gib": bytes_per_device(state) / 2**30,
        "first_loss": rows[0]["loss"],
        "last_loss": rows[-1]["loss"],
        "trained_parameters": sum(x.size for x in jax.tree.leaves(state.params)),
    }


def batches_of(config):
    """Returns the batches that the trainer draws for `config`."""
    objective = open_tasks(config, None)[0].objective()
    batches = Batches(objective, size=config.global_batch, val_fraction=0, seed=config.seed)
    return list(map(batches.training, range(config.steps)))


def in_plain_jax(config):
    batches = jax.device_put(batches_of(config))
    init, step = plain_gpt.make_step(config.model, make_schedule(config))
    # cuBLAS for every matmul is a little faster than the default, and compiles sooner.
    options = {"xla_gpu_enable_triton_gemm": False}
    lowered = jax.jit(step, donate_argnums=0).lower(jax.eval_shape(init), batches[0])
    compiled, ready = lowered.compile(options), iter(batches)
    wait_for_turn(timed=False)
    state = init()
    start_timing()
    step_ms, (_, loss) = wall_ms(
        lambda carry: compiled(carry[0], next(ready)),
        (state, None),
        config.steps // ROUNDS,
        ROUNDS - 1,
    )
    return {"step_ms": step_ms, "peak_gib": peak_gib(), "last_loss": float(loss)}


def in_pytorch(config, side, python):
    """Writes the settings and batches for torch_step.py, which takes this process's turn."""
    model, folder = config.model, config.out
    settings = vars(model) | {"family": model.family, "mlp_width": model.mlp_width}
    if model.family == "llama":
        settings["frequencies"] = model.rotary.frequencies(model.head_width).tolist()
    job = {
        "side": side,
        "model": settings,
        "lora": dataclasses.asdict(config.lora) if config.peft else None,
        "optimizer": vars(config.optimizer),
        "rates": make_schedule(config)(np.arange(config.steps)).tolist(),
        "rounds": ROUNDS,
    }
    folder.mkdir()
    (folder / "job.json").write_text(json.dumps(job, default=list))
    np.savez(folder / "batches.npz", **jax.tree.map(lambda *x: np.stack(x), *batches_of(config)))
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": "4"} | os.environ
    if subprocess.run([python, TORCH_STEP, folder], check=False, env=environment).returncode:
        raise SystemExit(f"{TORCH_STEP.name} failed, with the error above.")
    return json.loads((folder / "result.json").read_text())


def measure(name, arguments):
    if (side := ROWS[name].side) not in (JAXMP, PLAIN):
        jax.config.update("jax_platforms", "cpu")
    with configured(name, arguments.flags) as config:
        gpu_memory.set_share(config.memory_fraction)
        if side == JAXMP:
            row = through_the_trainer(config, arguments.compile_only)
        elif side == PLAIN:
            row = in_plain_jax(config)
        else:
            row = in_pytorch(config, side, arguments.python)
    row.setdefault("device", jax.devices()[0].device_kind)
    row["tokens_per_second"] = round(tokens_a_step(config) / row["step_ms"] * 1e3)
    return {key: round(x, 3) if isinstance(x, float) else x for key, x in row.items()}


def measured(arguments):
    """Yields each row's name with its result. Those that need the whole GPU come last."""
    names = sorted(matching(arguments.rows), key=lambda name: name not in SLOW_TO_COMPILE)
    passed_on = f"--flags={arguments.flags}", f"--python={arguments.python}"
    commands = {name: (__file__, f"--only={name}", *passed_on) for name in names}
    last = {name: commands.pop(name) for name in names if ROWS[name].work in WHOLE_GPU}
    # Other scripts start halfway, so that no turn at the end waits for them to compile.
    beside = {command: shlex.split(command) for command in arguments.beside}
    commands = dict(list(commands.items())[: len(commands) // 2]) | beside | commands
    # The last ones compile beside the others, and later find their programs in the cache.
    early = {f"{name}, compiling": (*x, "--compile-only") for name, x in last.items() if commands}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        group = in_turns(early | commands, at_once=arguments.jobs, limits=arguments.limits)
        try:
            for name, row in group:
                commands.pop(name, None)
                yield name, row
        except SystemExit as failure:  # The processes that waited may have left too little memory.
            print(f"{failure} They will be tried once more, alone.", flush=True)
        # An allocator that grows leaves gaps, for which a row that fills the GPU has no room.
        variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
        yield from in_turns(
            last | commands, at_once=1, limits=arguments.limits, variables=variables
        )


def print_table(results):
    print(f"\n{'':54}{'ms':>8}{'tokens/s':>10}{'GiB':>7}{'MFU':>7}{'speed':>7}{'memory':>7}")
    for name in filter(results.__contains__, ROWS):
        row, peer = results[name], results.get(peer_of(name))
        line = f"{name:54}{row['step_ms']:8.1f}{row['tokens_per_second']:10,}{row['peak_gib']:7.2f}"
        line += f"{row['mfu']:7.1%}" if row.get("mfu") else " " * 7
        if peer and peer is not row:
            speed, memory = peer["step_ms"] / row["step_ms"], row["peak_gib"] / peer["peak_gib"]
            line += f"{speed:7.3f}{memory:7.3f}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "train_step.json")
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help='as in "t5*"')
    parser.add_argument("--flags", default="", help="more flags of `jaxmp train`, for every row")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with PyTorch")
    parser.add_argument("--jobs", type=int, default=10, help="processes that live at a time")
    parser.add_argument(
        "--limits",
        type=int,
        nargs=2,
        default=(1200, 120),
        metavar="SECONDS",
        help="the time that a row may take to compile, and that for its turn",
    )
    parser.add_argument("--only", choices=ROWS, metavar="NAME", help="print one row")
    parser.add_argument("--compile-only", action="store_true", help="with --only: fill the cache")
    parser.add_argument(
        "--beside",
        nargs="+",
        default=[],
        metavar="COMMAND",
        help="other scripts that take turns with the rows, each quoted with its arguments",
    )
    arguments = parser.parse_args()
    if arguments.only:
        finish(measure(arguments.only, arguments))
    results, start = stored_rows(arguments.out, ROWS), time.perf_counter()
    try:
        for name, row in measured(arguments):
            print(f"After {time.perf_counter() - start:.0f} s, {name}: {row}", flush=True)
            if name in ROWS:
                # Asking JAX for the GPU's name would take memory from the rows.
                results |= {"device": row.pop("device"), name: row}
                write_results(arguments.out, results)
    finally:
        print_table(results)


if __name__ == "__main__":
    main()
