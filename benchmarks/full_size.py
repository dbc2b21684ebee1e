"""gpt2-124m, t5-220m and bert-base for 50 steps on one GPU, each with its own tokenizer.

python benchmarks/full_size.py [--data PATH] [--out FILE] [--presets NAME...]

The rows that it measures replace those in FILE, and the others stay.
"""

import argparse
import json
import statistics
from pathlib import Path

from common import RESULTS, peak_gib, train, write_results
from turns import in_turns

TOKENIZERS = {
    "gpt2-124m": "openai-community/gpt2",
    "t5-220m": "google-t5/t5-small",
    "bert-base": "google-bert/bert-base-uncased",
}
RECIPES, WARMUP = ("bf16-O2", "fp16-O2"), 10
SHARED = "--steps 50 --sample-bytes 0 --model.attention cudnn --optimizer.implementation pallas"


def measure(preset, recipe, data):
    flags = f"{preset} {SHARED} --precision {recipe} --tokenizer {TOKENIZERS[preset]}".split()
    rows, trainer, _ = train([*flags, "--data", data] if data else flags, in_turn=True)
    rates = [row["tokens_per_second"] for row in rows[WARMUP:]]
    return {
        "first_loss": round(rows[0]["loss"], 3),
        "last_loss": round(rows[-1]["loss"], 3),
        "val_loss": round(rows[-1]["val_loss"], 3),
        "skipped": sum(row["skipped"] for row in rows),
        "tokens_per_second": round(statistics.median(rates)),
        "peak_gib": round(peak_gib(), 2),
        "data_wait_percent": round(100 * trainer.data_wait, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "full_size.json")
    parser.add_argument("--data", default="", help="by default Python's standard library")
    parser.add_argument("--presets", nargs="+", choices=TOKENIZERS, default=list(TOKENIZERS))
    parser.add_argument("--only", nargs=2, metavar=("PRESET", "RECIPE"), help="print one row")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(*arguments.only, arguments.data)))
        return
    commands = {
        f"{preset} {recipe}": (__file__, "--data", arguments.data, "--only", preset, recipe)
        for preset in arguments.presets
        for recipe in RECIPES
    }
    rows = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    rows = {name: row for name, row in rows.items() if name not in ("device", "versions")}
    for name, row in in_turns(commands):
        rows[name] = row
        print(name, row, flush=True)
        write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
