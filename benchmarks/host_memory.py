"""The host's peak anonymous memory while a Llama of 1.1 GB in bf16 is loaded or exported.

python benchmarks/host_memory.py [--folder DIR] [--out FILE]

Each case runs in its own process, on the CPU. Mapped files do not count, since the kernel takes
their pages back at will. A figure is the peak above that process's memory after its imports, and
without the loaded model, which on a GPU would not be on the host.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxmp
import jaxmp.checkpoint.weights
from common import RESULTS, in_own_process, write_results
from jaxmp.models import LlamaConfig
from jaxmp.models.hugging_face import checkpoint, tensors
from jaxmp.models.pretrained import parameter_shapes
from jaxmp.parallel.host_weights import LazyWeights

CONFIG = LlamaConfig(
    layers=10, hidden=2048, heads=16, kv_heads=4, mlp_hidden=5632, vocab_size=24576
)
TRAIN = (
    "--tokenizer bytes --steps 1 --global-batch 1 --model.sequence-length 8 --val-fraction 0 "
    "--precision bf16-O2 --grad-dtype bf16 --optimizer.mu-dtype bf16 --optimizer.nu-dtype bf16"
)
CASES = {  # Each has the function to call, and its source.
    "load from files": ("load", "files"),
    "load from a run": ("load", "run"),
    "load with a grown embedding": ("grow", "files"),
    "export from files": ("export", "files"),
    "export from a run": ("export", "run"),
    "export with LoRA merged": ("export", "lora"),
}


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def write_sources(folder):
    """Writes random weights in three shards, and trains all of them and a LoRA for a step."""
    shapes, generator = parameter_shapes(CONFIG), np.random.default_rng(0)
    weights = LazyWeights(shapes, lambda p: (generator.random(shapes[p], np.float32) - 0.5) / 20)
    (files := folder / "files").mkdir(parents=True)
    tensors._SHARD_BYTES = 4 * 10**8
    checkpoint.write(CONFIG, weights, files, np.dtype(jnp.bfloat16))
    for name, flags in (("run", ""), ("lora", "--peft lora --lora.targets attention mlp")):
        line = f"train --init-from {files} --data {__file__} {TRAIN} {flags} --out {folder / name}"
        subprocess.run([sys.executable, "-m", "jaxmp", *line.split()], check=True)


def measure(action, source):
    jnp.zeros(1).block_until_ready()
    before = peak = anonymous_bytes()

    def watch():
        nonlocal peak
        while True:
            peak = max(peak, anonymous_bytes())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    on_device, start = 0, time.perf_counter()
    if action == "export":
        jaxmp.save_pretrained(jaxmp.open_pretrained(source), out := f"{source}-export")
        shutil.rmtree(out)
    else:
        size = CONFIG.vocab_size + (128 if action == "grow" else 0)
        model = jax.block_until_ready(jaxmp.load_pretrained(source, "bf16-O2", vocab_size=size))
        on_device = sum(x.nbytes for x in jax.tree.leaves(model))
    seconds = round(time.perf_counter() - start, 1)
    return {"peak_mb": round((peak - before - on_device) / 1e6), "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="Keep the model and its runs here, for reuse.")
    parser.add_argument("--out", type=Path, default=RESULTS / "host_memory.json")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
        return
    sizes = [int(np.prod(shape)) for shape in parameter_shapes(CONFIG).values()]
    rows = {"parameters": sum(sizes), "largest_weight": max(sizes)}
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := arguments.folder or Path(scratch)) / "files").exists():
            write_sources(folder)
        for case, (action, source) in CASES.items():
            rows[case] = in_own_process(__file__, "--measure", action, folder / source)
            print(case, rows[case], flush=True)
    write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
