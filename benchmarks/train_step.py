"""gpt2-124m on real text: `jaxmp train` beside plain JAX with Optax, each in its own process.

python benchmarks/train_step.py [--out FILE]
"""

import argparse
import json
import statistics
from pathlib import Path

import jax

import plain_gpt
from common import RESULTS, in_own_process, library_batches, train, wall_ms, write_results
from jaxmp.cli.train import parse_train
from jaxmp.training.optimizer import make_schedule

FLAGS = "gpt2-124m --steps 60 --val-fraction 0 --sample-bytes 0"
CONFIG = parse_train(FLAGS.split())
TOKENS = CONFIG.global_batch * CONFIG.model.sequence_length
WARMUP = 10


def through_the_trainer():
    rows, *_ = train([*FLAGS.split(), "--optimizer.implementation", "pallas"])
    rate = statistics.median(row["tokens_per_second"] for row in rows[WARMUP:])
    return TOKENS / rate * 1e3, rows[-1]["loss"]


def plain(compiler_options):
    batches = library_batches(CONFIG)
    ready = iter(jax.device_put([batches.training(step) for step in range(CONFIG.steps)]))
    state, step = plain_gpt.make_step(CONFIG.model, make_schedule(CONFIG))
    step = jax.jit(step, donate_argnums=0, compiler_options=compiler_options)
    time, (_, loss) = wall_ms(lambda carry: step(carry[0], next(ready)), (state, None))
    return time, float(loss)


VARIANTS = {
    "jaxmp train, bf16-O2, fp32 gradients": through_the_trainer,
    "plain JAX + Optax": lambda: plain(None),
    "plain JAX + Optax, cuBLAS only": lambda: plain({"xla_gpu_enable_triton_gemm": False}),
}


def measure(name):
    time, loss = VARIANTS[name]()
    return {
        "step_ms": round(time, 2),
        "tokens_per_second": round(TOKENS / time * 1e3),
        "peak_gib": round(jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30, 2),
        "last_loss": round(loss, 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "train_step.json")
    parser.add_argument("--only", choices=VARIANTS, help="print one variant's result")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.only)))
        return
    results = {}
    for name in VARIANTS:
        results[name] = in_own_process(__file__, "--only", name)
        print(name, results[name], flush=True)
    write_results(arguments.out, results)


if __name__ == "__main__":
    main()
