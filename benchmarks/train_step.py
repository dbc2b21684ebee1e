"""A training step: `jaxmp train` beside torch.compile and plain JAX with Optax, on the same text.

python benchmarks/train_step.py [--out FILE] [--rows NAME...]

Each row has its own process. They compile side by side, and then take turns on the GPU. Rows
that --rows leaves out stay in the file as they are.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import jax
import numpy as np

import plain_gpt
from common import RESULTS, library_batches, peak_gib, train_in_turn, wall_ms, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_schedule
from turns import in_turns, wait_for_turn

ROUND = 10
STEPS = {"gpt2-124m": 80, "gpt-1.3b": 50, "t5-220m": 60, "bert-base": 60, "llama-1b": 40}
TORCH, PLAIN = "torch.compile", "plain JAX + Optax"
COMPACT = "--grad-dtype bf16 --optimizer.mu-dtype int8 --optimizer.nu-dtype int8"
ROWS = {
    f"{preset}: {name}": (preset, way)
    for preset, name, way in [
        ("llama-1b", TORCH, TORCH),
        ("gpt-1.3b", TORCH, TORCH),
        ("gpt2-124m", TORCH, TORCH),
        ("gpt2-124m", "jaxmp", ""),
        ("gpt2-124m", PLAIN, PLAIN),
        ("gpt2-124m", "jaxmp, no layer kernels", "--no-kernels"),
        ("gpt2-124m", "jaxmp, dropout 0.1", "--model.dropout 0.1"),
        ("gpt2-124m", "jaxmp, 4 microbatches", "--micro-batch 8"),
        ("gpt-1.3b", "jaxmp", ""),
        ("gpt-1.3b", PLAIN, PLAIN),
        ("gpt-1.3b", "jaxmp, bf16 gradients", "--grad-dtype bf16"),
        ("gpt-1.3b", "jaxmp, bf16 gradients, int8 moments", COMPACT),
        ("llama-1b", "jaxmp, --no-pack", "--no-pack"),
        ("llama-1b", "jaxmp", ""),
        ("t5-220m", "jaxmp", ""),
        ("bert-base", "jaxmp", ""),
    ]
}


def flags_of(preset):
    return f"{preset} --steps {STEPS[preset]} --val-fraction 0 --sample-bytes 0".split()


def tokens_a_step(preset):
    config = parse_train(flags_of(preset))
    return config.global_batch * sum(config.model.lengths)


def through_the_trainer(preset, flags):
    rows = train_in_turn([*flags_of(preset), *flags.split()])
    tokens = tokens_a_step(preset)
    times = [tokens / row["tokens_per_second"] * 1e3 for row in rows]
    rounds = [statistics.mean(times[i : i + ROUND]) for i in range(ROUND, len(rows), ROUND)]
    if skipped := sum(row["skipped"] for row in rows):
        raise SystemExit(f"{skipped} steps were skipped, so the time does not count.")
    return statistics.median(rounds), rows[-1]["loss"]


def batches_of(config):
    return list(map(library_batches(config).training, range(config.steps)))


def plain(preset):
    config = parse_train(flags_of(preset))
    batches = jax.device_put(batches_of(config))
    init, step = plain_gpt.make_step(config.model, make_schedule(config))
    # cuBLAS for every matmul is a little faster than the default, and compiles sooner.
    options = {"xla_gpu_enable_triton_gemm": False}
    lowered = jax.jit(step, donate_argnums=0).lower(jax.eval_shape(init), batches[0])
    compiled, ready = lowered.compile(options), iter(batches)
    wait_for_turn()
    time, (_, loss) = wall_ms(
        lambda carry: compiled(carry[0], next(ready)),
        (init(), None),
        ROUND,
        len(batches) // ROUND - 1,
    )
    return time, float(loss)


def command_for(name, folder):
    preset, way = ROWS[name]
    if way != TORCH:
        return __file__, "--only", name
    config, path = parse_train(flags_of(preset)), Path(folder, f"{preset}.npz")
    arrays = jax.tree.map(lambda *rows: np.stack(rows), *batches_of(config))
    np.savez(path, **arrays, rates=make_schedule(config)(np.arange(config.steps)))
    model = config.model
    sizes = model.layers, model.hidden, model.heads, model.sequence_length, model.vocab_size
    if model.family == "llama":
        rotary = model.rotary.frequencies(model.head_width).tolist()
        sizes += model.kv_heads, model.mlp_width, rotary
    return Path(__file__).with_name(f"torch_{model.family}.py"), json.dumps(sizes), path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "train_step.json")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME")
    parser.add_argument("--only", choices=ROWS, help="print one row of JAX's")
    arguments = parser.parse_args()
    if arguments.only:
        preset, way = ROWS[arguments.only]
        time, loss = plain(preset) if way == PLAIN else through_the_trainer(preset, way)
        print(json.dumps({"step_ms": time, "peak_gib": peak_gib(), "last_loss": loss}))
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    stored = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    results = {name: row for name, row in stored.items() if name in ROWS}
    with tempfile.TemporaryDirectory() as folder:
        for name, row in in_turns({name: command_for(name, folder) for name in arguments.rows}):
            row["tokens_per_second"] = round(tokens_a_step(ROWS[name][0]) / row["step_ms"] * 1e3)
            results[name] = {k: round(x, 2) if isinstance(x, float) else x for k, x in row.items()}
            print(name, results[name], flush=True)
            write_results(arguments.out, results)


if __name__ == "__main__":
    main()
