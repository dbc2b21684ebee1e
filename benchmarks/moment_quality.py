"""The validation loss of gpt2-124m after 1,000 steps with each moment dtype, beside two seeds.

python benchmarks/moment_quality.py [--out FILE] [--tokenizer NAME] [--seeds N] [--jobs N]
    [-- FLAGS OF jaxmp train]

The text is the Python source of the installed packages. No token is trained on twice. The runs go
side by side, in 12% of the GPU's memory each. With several seeds, each dtype's mean difference from
fp32 with the same seed gets a standard error.
"""

import argparse
import concurrent.futures
import json
import os
import random
import site
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import RESULTS, write_results
from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.cli import main as jaxmp
from jaxmp.cli.settings import parse_train
from jaxmp.data.corpus import open_corpus
from jaxmp.data.sources import find_sources

COMPACT = "bf16", "fp16", "int8"
FLAGS = "gpt2-124m --steps 1000 --global-batch 16 --eval-batches 64 --val-fraction 0.06"
_LONGEST_FILE = 200_000  # Longer ones are mostly generated tables.
_BYTES_A_TOKEN = 2.7  # GPT-2's tokenizer takes fewer for Python, which leaves tokens to spare.


def write_text(path, size):
    """About `size` bytes of source files, in a random order and each content once."""
    files = sorted(file for folder in site.getsitepackages() for file in Path(folder).rglob("*.py"))
    random.Random(0).shuffle(files)
    seen = set()
    with path.open("w") as out:
        for file in files:
            text = file.read_text(errors="replace")
            if text.strip() and len(text) <= _LONGEST_FILE and hash(text) not in seen:
                seen.add(hash(text))
                out.write(json.dumps({"text": text}) + "\n")
                if (size := size - len(text)) <= 0:
                    return


def prepare(folder, tokenizer, config):
    """Returns the number of tokens, which suffices for one pass."""
    trained = config.steps * config.global_batch * config.model.sequence_length
    needed = trained / (1 - config.val_fraction)
    write_text(folder / "text.jsonl", _BYTES_A_TOKEN * needed)
    arguments = ["--out", str(folder / "tokens"), "--tokenizer", tokenizer]
    if status := jaxmp(["prepare", str(folder / "text.jsonl"), *arguments]):
        raise SystemExit(status)
    corpus = open_corpus(find_sources([folder / "tokens.bin"]), load_tokenizer(tokenizer))
    if (tokens := len(corpus)) < needed:
        raise SystemExit(
            f"The installed packages gave {tokens:,} tokens, and the runs need {needed:,.0f}. "
            "Install more of them (PyTorch, transformers), or train for fewer steps."
        )
    return tokens


def train(folder, flags, dtype, seed):
    out = folder / f"{dtype}-{seed}"
    own = ["--optimizer.mu-dtype", dtype, "--optimizer.nu-dtype", dtype, "--seed", str(seed)]
    command = [sys.executable, "-m", "jaxmp", "train", *flags, *own, "--out", str(out)]
    environment = os.environ | {"XLA_CLIENT_MEM_FRACTION": "0.12"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    result = {
        "val_loss": round(rows[-1]["val_loss"], 5),
        "last_100_losses": round(statistics.mean(row["loss"] for row in rows[-100:]), 5),
        "skipped": sum(row["skipped"] for row in rows),
    }
    print(f"{dtype}, seed {seed}: {result}", flush=True)
    return result


def compare(runs, seeds):
    """Compact runs against fp32 with their seed, and fp32's other seeds against its first."""
    results = {}
    for (dtype, seed), run in runs.items():
        baseline = runs["fp32", 0 if dtype == "fp32" else seed]
        run["percent_over_fp32"] = round(100 * (run["val_loss"] / baseline["val_loss"] - 1), 3)
        results[f"{dtype}, seed {seed}"] = run
    for dtype in COMPACT if seeds > 1 else ():
        percents = [runs[dtype, seed]["percent_over_fp32"] for seed in range(seeds)]
        results[f"{dtype}, all seeds"] = {
            "percent_over_fp32": round(statistics.mean(percents), 3),
            "standard_error": round(statistics.stdev(percents) / seeds**0.5, 3),
        }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "moment_quality.json")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seeds", type=int, default=1, help="for each dtype; fp32 has 2 or more")
    parser.add_argument("--jobs", type=int, default=5, help="runs at a time")
    parser.add_argument("flags", nargs="*", default=FLAGS.split(), help=f"by default {FLAGS}")
    arguments = parser.parse_args()
    config = parse_train(arguments.flags)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokens = prepare(folder, arguments.tokenizer, config)
        flags = [*arguments.flags, "--data", str(folder / "tokens.bin"), "--sample-bytes", "0"]
        flags += ["--tokenizer", arguments.tokenizer]
        flags += ["--eval-every", str(config.steps), "--checkpoint-every", str(config.steps)]
        runs = [("fp32", seed) for seed in range(max(arguments.seeds, 2))]
        runs += [(dtype, seed) for dtype in COMPACT for seed in range(arguments.seeds)]
        with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
            jobs = {run: pool.submit(train, folder, flags, *run) for run in runs}
    runs = compare({run: job.result() for run, job in jobs.items()}, arguments.seeds)
    for name, run in runs.items():
        print(f"{name}: {run}")
    write_results(arguments.out, {"flags": " ".join(arguments.flags), "tokens": tokens, **runs})


if __name__ == "__main__":
    main()
