"""gpt2-124m on real text: `jaxmp train` beside plain JAX with Optax, each in its own process.

python benchmarks/train_step.py [--out FILE]
"""

import argparse
import dataclasses
import json
import statistics
import tempfile
from pathlib import Path

import jax

import plain_gpt
from common import RESULTS, in_own_process, wall_ms, write_results
from jaxmp.data.batches import Batches
from jaxmp.data.text import standard_library
from jaxmp.training.loop import Trainer
from jaxmp.training.optimizer import make_schedule
from jaxmp.training.presets import preset

CONFIG = dataclasses.replace(preset("gpt2-124m"), steps=60, val_fraction=0, sample_bytes=0)
TOKENS = CONFIG.global_batch * CONFIG.model.sequence_length
WARMUP = 10


def through_the_trainer():
    with tempfile.TemporaryDirectory() as folder:
        optimizer = dataclasses.replace(CONFIG.optimizer, implementation="pallas")
        Trainer(dataclasses.replace(CONFIG, out=Path(folder), optimizer=optimizer)).run()
        rows = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    rate = statistics.median(row["tokens_per_second"] for row in rows[WARMUP:])
    return TOKENS / rate * 1e3, rows[-1]["loss"]


def plain(compiler_options):
    length, size = CONFIG.model.sequence_length, CONFIG.global_batch
    batches = Batches(standard_library().tokens, length=length, size=size, val_fraction=0, seed=0)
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
