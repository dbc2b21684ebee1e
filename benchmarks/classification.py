"""Trains classifiers on BANKING77 with `jaxmp train`, and measures them with `jaxmp eval`.

python benchmarks/classification.py FOLDER [--out FILE] [--python PYTHON] [--only NAME ...]

FOLDER has the dataset's train.csv and test.csv. It is PolyAI's, under CC BY 4.0: Casanueva et al.,
"Efficient Intent Detection with Dual Sentence Encoders", 2020. The test file only measures the last
checkpoint, and chooses nothing. --python names an interpreter that has PyTorch, transformers and
scikit-learn, if this one lacks them. No GPU is needed.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import RESULTS, stored_rows, write_results

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EQUAL = (
    "--epochs 2 --optimizer.learning-rate 3e-4 --global-batch 32 --model.sequence-length 32 "
    "--val-fraction 0 --model.dropout 0.1 --model.attention-dropout 0.1"
)
SUBSET = "--epochs 2 --global-batch 16 --model.sequence-length 64 --val-fraction 0"
EVERY_NTH_INTENT = 10


def output_of(*command):
    return subprocess.run(
        [*map(str, command)], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def jaxmp(*arguments):
    return output_of(sys.executable, "-m", "jaxmp", *arguments)


def evaluated(source, data, *flags):
    found = json.loads(jaxmp("eval", source, "--data", data / "test.csv", "--json", *flags))
    return {name: round(found[name], 6) for name in ("count", "loss", "accuracy", "macro_f1")}


def trained(model, data, work, flags="", *more):
    given = "--init-from", model, "--data", data / "train.csv", "--out", work / "run"
    start = time.perf_counter()
    print(jaxmp("train", "--task", "classify", *given, *flags.split(), *more))
    seconds = round(time.perf_counter() - start)
    return {"flags": flags, "train_seconds": seconds, **evaluated(work / "run", data)}


def peer(python, *arguments):
    script = Path(__file__).with_name("torch_classifier.py")
    return json.loads(output_of(python, script, *arguments).splitlines()[-1])


def by_default(data, work, python):
    """transformers and scikit-learn measure the export again, to check `jaxmp eval`."""
    found = trained(MINILM, data, work, "", "--val-data", data / "test.csv")
    jaxmp("export", work / "run", work / "export")
    return {"jaxmp": found, "its export": peer(python, work / "export", data, 256, 0)}


def equal_settings(data, work, python):
    ours = trained(MINILM, data, work, EQUAL)
    return {"jaxmp": ours, "transformers": peer(python, MINILM, data, 32, 2)}


def adapted(model, method):
    def run(data, work, _):
        for name in ("train.csv", "test.csv"):
            with (data / name).open(newline="") as file:
                header, *rows = csv.reader(file)
            intents = sorted({label for _, label in rows})[::EVERY_NTH_INTENT]
            with (work / name).open("w", newline="") as file:
                csv.writer(file).writerows([header, *(x for x in rows if x[1] in intents)])
        untuned = evaluated(model, work, "--task", "classify")
        tuned = trained(model, work, work, f"{SUBSET} --peft {method}")
        return {"intents": len(intents), "untuned": untuned, "tuned": tuned}

    return run


ROWS = {
    "default": by_default,
    "equal": equal_settings,
    "ptuning": adapted("distilbert/distilgpt2", "ptuning"),
    "lora": adapted("google/flan-t5-small", "lora"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS / "classification.json")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as work:
            row = ROWS[name](arguments.folder, Path(work), arguments.python)
        print(name, json.dumps(row, indent=1), flush=True)
        write_results(arguments.out, stored_rows(arguments.out, ROWS) | {name: row})


if __name__ == "__main__":
    main()
