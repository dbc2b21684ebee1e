"""NVIDIA's validation of its distributed Adam (NeMo pull request 4900), at a small size.

Each model trains for 50 steps on 2 x 2 x 2 virtual CPU devices, in each recipe, with ZeRO and
without. The two runs' losses must agree within 0.002 at every step.

python benchmarks/zero_validation.py [--jobs N] [--out FILE]
"""

import argparse
import contextlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from common import RESULTS, in_own_process, train, write_results
from jaxmp.policy import RECIPES

LIMIT = 0.002
SHARED = (
    "--steps 50 --global-batch 16 --micro-batch 2 --val-fraction 0 --sample-bytes 0 "
    "--mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 --optimizer.learning-rate 6e-4 "
    "--model.hidden 64 --model.sequence-length 64 --model.dropout 0.1"
)
MODELS = {
    "GPT": "gpt-tiny --model.layers 4",
    "GPT, interleaved": "gpt-tiny --model.layers 4 --mesh.virtual-stages 2",
    "T5": "t5-tiny --model.layers 2",
    "BERT": "bert-tiny --model.layers 4",
}


def compare(model, recipe, more=""):
    """`more` are flags that override ours."""
    runs, held = {}, []
    for name in ("zero", "no-zero"):
        flags = f"{SHARED} --precision {recipe} --optimizer.{name}"
        with contextlib.redirect_stdout(io.StringIO()):
            runs[name], _, state = train(f"{MODELS[model]} {flags} {more}".split())
        held.append(sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state.optimizer)))
    sharded, plain = (np.array([row["loss"] for row in rows], float) for rows in runs.values())
    return {
        "first_loss": round(sharded[0], 4),
        "last_loss": {"zero": round(sharded[-1], 4), "no_zero": round(plain[-1], 4)},
        "largest_difference": np.abs(sharded - plain).max(),
        "state_on_a_device": round(held[0] / held[1], 3),
        "skipped": [sum(row["skipped"] for row in rows) for rows in runs.values()],
    }


def holds(row):
    learns = row["last_loss"]["zero"] < row["first_loss"]
    return learns and row["state_on_a_device"] < 0.6 and row["largest_difference"] <= LIMIT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "zero_validation.json")
    parser.add_argument("--jobs", type=int, default=2, help="rows that run at once")
    parser.add_argument("--only", nargs=2, metavar=("MODEL", "RECIPE"), help="print one row")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    if arguments.only:
        print(json.dumps(compare(*arguments.only)))
        return
    recipes = [name for name in RECIPES if name != "fp8"]  # The limit is one for 16 bits.
    cases, rows = [(model, recipe) for model in MODELS for recipe in recipes], {}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = pool.map(lambda case: in_own_process(__file__, "--only", *case), cases)
        for case, row in zip(cases, results, strict=True):
            rows[" ".join(case)] = row
            print(*case, row, flush=True)
    write_results(arguments.out, rows)
    if failed := [name for name, row in rows.items() if not holds(row)]:
        raise SystemExit(f"These do not learn or shard, or differ by more than {LIMIT}: {failed}")


if __name__ == "__main__":
    main()
