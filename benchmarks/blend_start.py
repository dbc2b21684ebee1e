"""How soon a run of 10^9 samples on a blend of 100 corpora is ready, and what its batches cost.

python benchmarks/blend_start.py [--out FILE]

Each corpus is a prepared dataset of 10^10 tokens in 10^5 documents: 20 GB in a sparse file.
The time runs from the command's settings to its first batch, without compiling the step.
"""

import argparse
import resource
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

from common import RESULTS, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.data.indexed_files import MAGIC
from jaxmp.trainer.startup import RunSetup

CORPORA, BATCH, STEPS = 100, 1000, 10**6
DOCUMENTS, LENGTH = 10**5, 10**5


def write_corpus(prefix, number):
    """Its tokens are zeros, which take no disk, after a first one that tells it from the others."""
    with open(f"{prefix}.bin", "wb") as tokens:
        tokens.write(np.uint16(number).tobytes())
        tokens.truncate(2 * DOCUMENTS * LENGTH)
    with open(f"{prefix}.idx", "wb") as index:
        index.write(struct.pack("<9sQBQQ", MAGIC, 1, 8, DOCUMENTS, DOCUMENTS + 1))
        index.write(np.full(DOCUMENTS, LENGTH, "<i4").tobytes())
        index.write((2 * LENGTH * np.arange(DOCUMENTS)).tobytes())
        index.write(np.arange(DOCUMENTS + 1).tobytes())
    return f"{prefix}.bin"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "blend_start.json")
    out, weights = parser.parse_args().out, np.random.default_rng(0).lognormal(size=CORPORA)
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_corpus(Path(folder, str(n)), n) for n in range(CORPORA)]
        flags = f"--steps {STEPS} --global-batch {BATCH} --model.sequence-length 1024"
        flags += (
            f" --tokenizer bytes --out {folder}/run --data-weights {' '.join(map(str, weights))}"
        )
        start = time.perf_counter()
        batches = RunSetup(parse_train([*flags.split(), "--data", *paths])).batches()
        batches.training(0)
        results = {"start_s": time.perf_counter() - start}
        for name, first in (("first", 1), ("last", STEPS - 5)):
            start = time.perf_counter()
            for step in range(first, first + 5):
                batches.training(step)
            results[f"{name}_batches_s"] = (time.perf_counter() - start) / 5
    results["peak_gib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(results := {name: round(x, 3) for name, x in results.items()})
    write_results(out, results)


if __name__ == "__main__":
    main()
