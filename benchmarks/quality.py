"""What FP8 and compact moments cost in validation loss, on a Llama of 150M parameters.

python benchmarks/quality.py [--dictionary FILE] [--tokens PREFIX] [--seeds N] [--out FILE]

The text is the GNU Collaborative International Dictionary of English, Debian's dict-gcide. Each
variant is paired with bf16-O2 on the same seed, so with the same initial weights and batches. The
variants run side by side, each in a process that compiles once. Runs that FILE holds are kept.
"""

import argparse
import concurrent.futures
import dataclasses
import gzip
import json
import multiprocessing
import os
import re
import statistics
import tempfile
from pathlib import Path

import jax

import jaxmp
from common import RESULTS, write_results
from jaxmp.cli import main as command
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_model, make_step
from jaxmp.data.batches import Batches
from jaxmp.tasks.registry import open_tasks

FLAGS = (
    "llama-tiny --model.layers 12 --model.hidden 896 --model.heads 14 --model.kv-heads 2 "
    "--model.mlp-hidden 2560 --model.vocab-size 50257 --model.sequence-length 512 --no-pack "
    "--global-batch 16 --steps 1000 --val-fraction 0.05 --eval-batches 48 "
    "--optimizer.learning-rate 5e-4 --optimizer.warmup-steps 200"
)
BASELINE = "bf16-O2"
VARIANTS = {
    BASELINE: "",
    "fp8": "--precision fp8",
    **{
        f"{dtype} moments": f"--optimizer.mu-dtype {dtype} --optimizer.nu-dtype {dtype}"
        for dtype in ("bf16", "int8")
    },
}


def prepare(dictionary, prefix):
    """Tokenizes the entries, without their line breaks and the notes that name their sources."""
    text = gzip.decompress(dictionary.read_bytes()).decode("latin-1")
    text = re.sub(r"\[[^][]*(Webster|WordNet|PJC)[^][]*\]", "", text)
    entries = (" ".join(entry.split()) for entry in re.split(r"\n\n(?=\S)", text))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "entries.jsonl")
        path.write_text("".join(json.dumps({"text": x}) + "\n" for x in entries if x))
        options = "--out", str(prefix), "--tokenizer", "openai-community/gpt2"
        if status := command(["prepare", str(path), *options]):
            raise SystemExit(status)


def train(variant, flags, seeds):
    """Returns the result of each seed's run, with the trainer's step, batches and validation."""
    config = parse_train(flags.split())
    objective, step = open_tasks(config, None)[0].objective(), make_step(config, jaxmp.make_mesh())
    if objective.split(config.val_fraction).kept < config.steps * config.global_batch:
        raise ValueError("The text is too short to train on each token only once.")
    results = {}
    for seed in seeds:
        size, fraction = config.global_batch, config.val_fraction
        batches = Batches(objective, size=size, val_fraction=fraction, seed=seed)
        state, rows = step.init(make_model(dataclasses.replace(config, seed=seed))), []
        for number in range(config.steps):
            state, metrics = step(state, batches.training(number))
            rows.append(metrics)
        readers = batches.in_order(batches.held_out(config.eval_batches))
        sums = [step.evaluate(state, step.read_batch(size, read)) for read in readers]
        loss, tokens = (sum(float(x.sum()) for x in side) for side in zip(*sums, strict=True))
        rows = jax.device_get(rows)
        results[str(seed)] = {
            "val_loss": round(loss / tokens, 5),
            "last_100_losses": round(statistics.mean(float(x.loss) for x in rows[-100:]), 5),
            "skipped": sum(int(x.skipped) for x in rows),
        }
        print(f"{variant}, seed {seed}: {results[str(seed)]}", flush=True)
    return results


def paired(runs, baseline):
    """Returns the mean difference from the baseline with the same seed, and its standard error."""
    pairs = [(runs[seed], baseline[seed]) for seed in runs if seed in baseline]
    percents = [100 * (ours["val_loss"] / base["val_loss"] - 1) for ours, base in pairs]
    error = statistics.stdev(percents) / len(percents) ** 0.5 if len(percents) > 1 else None
    return {
        "percent": round(statistics.mean(percents), 3),
        "standard_error": error and round(error, 3),
        "pairs": [round(x, 3) for x in percents],
    }


def parse_and_prepare(parser, out):
    """Adds the flags that comparisons of loss share. Returns the arguments and the token file."""
    parser.add_argument("--out", type=Path, default=out)
    parser.add_argument("--dictionary", type=Path, default="/usr/share/dictd/gcide.dict.dz")
    parser.add_argument("--tokens", type=Path, default="runs/gcide", help="made if it is missing")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not (tokens := Path(f"{arguments.tokens}.bin")).exists():
        prepare(arguments.dictionary, arguments.tokens)
    return arguments, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--flags", default="", help="more flags of `jaxmp train`")
    arguments, tokens = parse_and_prepare(parser, RESULTS / "quality.json")
    flags = f"{FLAGS} {arguments.flags}".strip()
    stored = json.loads(arguments.out.read_text()) if arguments.out.exists() else {"flags": flags}
    if stored["flags"] != flags:
        raise SystemExit(f"{arguments.out} holds runs with other flags. Use another --out.")
    runs = {variant: stored.get("runs", {}).get(variant, {}) for variant in VARIANTS}
    missing = {
        variant: [seed for seed in range(arguments.seeds) if str(seed) not in runs[variant]]
        for variant in (BASELINE, *arguments.variants)
    }
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(len(VARIANTS), context) as pool:
        jobs = {
            x: pool.submit(train, x, f"{flags} {VARIANTS[x]} --data {tokens}", seeds)
            for x, seeds in missing.items()
            if seeds
        }
    for variant, job in jobs.items():
        runs[variant] |= job.result()
    others = (x for x in VARIANTS if x != BASELINE and runs[x])
    differences = {variant: paired(runs[variant], runs[BASELINE]) for variant in others}
    print(json.dumps(differences, indent=1))
    write_results(arguments.out, {"flags": flags, "differences": differences, "runs": runs})


if __name__ == "__main__":
    main()
