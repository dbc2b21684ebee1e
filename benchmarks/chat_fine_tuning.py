"""Fine-tunes a chat model in fp32, whole and with LoRA, and compares each loss with transformers'.

python benchmarks/chat_fine_tuning.py [--out FILE] [--python PYTHON] [--data FILE] [--steps N]

jaxmp's side is `jaxmp train`, which packs. The peer takes the same batches, learning rates and
initial adapter, but runs each conversation in a row of its own. It needs no GPU. --python names an
interpreter that has PyTorch, transformers and peft, if this one lacks them.
"""

import argparse
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxmp
from common import RESULTS, train, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_model
from jaxmp.config.schedule import make_schedule
from jaxmp.trainer.startup import RunSetup

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = "--precision fp32 --global-batch 1 --model.sequence-length 256 --val-fraction 0"
WAYS = {"whole": "", "LoRA": "--peft lora"}
MODULES = ("math", "os", "statistics", "itertools", "heapq", "shutil", "textwrap", "random")


def write_chats(path):
    """Asks about functions of Python's standard library, and answers with their docstrings."""
    turns = [
        [
            {"role": "user", "content": f"What does {module}.{name} do?"},
            {"role": "assistant", "content": " ".join(x.__doc__.strip().split("\n\n")[0].split())},
        ]
        for module in MODULES
        for name, x in inspect.getmembers(importlib.import_module(module), callable)
        if x.__doc__ and not name.startswith("_")
    ]
    # Of three questions, the last two share a conversation.
    chats = [chat for a, b, c in zip(*[iter(turns)] * 3, strict=False) for chat in (a, [*b, *c])]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def peer_losses(flags, folder, python):
    config = parse_train([*flags, "--out", str(folder / "unused")])
    batches = map(RunSetup(config).batches.training, range(config.steps))
    arrays = jax.tree.map(lambda *rows: np.stack(rows), *batches)
    np.savez(folder / "batches.npz", **arrays, rates=make_schedule(config)(np.arange(config.steps)))
    if config.peft:
        jaxmp.save_adapter(make_model(config), folder / "adapter", base=MODEL)
    (folder / "optimizer.json").write_text(json.dumps(vars(config.optimizer)))
    command = python, Path(__file__).with_name("torch_chat.py"), MODEL, folder
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(flags, python):
    with tempfile.TemporaryDirectory() as folder:
        peer = peer_losses(flags, Path(folder), python)
    ours, theirs = np.array([row["loss"] for row in train(flags)[0]]), np.array(peer["losses"])
    return {
        "largest_relative_difference": float(np.abs(ours / theirs - 1).max()),
        "peer": peer["versions"],
        "jaxmp": ours.round(6).tolist(),
        "transformers": theirs.round(6).tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "chat_fine_tuning.json")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        if (data := arguments.data) is None:
            write_chats(data := Path(folder, "chats.jsonl"))
        flags = [*FLAGS.split(), "--init-from", MODEL, "--data", str(data)]
        flags += ["--steps", str(arguments.steps)]
        for name, more in WAYS.items():
            results[name] = compare([*flags, *more.split()], arguments.python)
            write_results(arguments.out, results)
    worst = {name: row["largest_relative_difference"] for name, row in results.items()}
    print("The largest relative difference of a step's loss:", worst)
    if not all(difference < 0.01 for difference in worst.values()):
        raise SystemExit("A loss differs by 1% or more.")


if __name__ == "__main__":
    main()
