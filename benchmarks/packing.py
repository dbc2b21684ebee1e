"""The padding that packing leaves for several distributions of lengths, and the cost of its plan.

python benchmarks/packing.py [--out FILE]
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from common import RESULTS, write_results
from jaxmp.data import indexed
from jaxmp.data.corpus import Corpus
from jaxmp.data.packing import PackedSamples
from jaxmp.data.supervised import DecoderPairs

SAMPLES, MANY = 20_000, 3_000_000
SEQUENCES = (1024, 2048, 4096)
LENGTHS = {
    "uniform, 20 to 200": lambda rng, n: rng.integers(20, 201, n),
    "uniform, 90 to 110": lambda rng, n: rng.integers(90, 111, n),
    "log-normal, median 150": lambda rng, n: rng.lognormal(np.log(150), 1, n),
    "log-normal, median 500": lambda rng, n: rng.lognormal(np.log(500), 0.7, n),
    "half near 35, half near 275": lambda rng, n: rng.choice([35, 275], n) * rng.normal(1, 0.05, n),
}


def pairs_of(lengths, prefix):
    """The index is sorted by length, and the tokens are zeros."""
    with indexed.Writer(prefix, 256) as writer:
        for length in np.sort(lengths.astype(int).clip(3)).tolist():
            for size in (length // 2, length - length // 2 - 1):
                writer.add(np.zeros(size, np.uint8))
                writer.end_sequence()
            writer.end_document()
        writer.finish(pairs=True)
    return Corpus("pairs", indexed.open_datasets([prefix]), 256, [])


def pack(corpus, length):
    return PackedSamples(DecoderPairs(corpus, length, end=1), val_fraction=0.02, seed=0)


def cost_of_plan(corpus):
    start = time.process_time()
    pack(corpus, 2048)
    seconds = time.process_time() - start
    tracemalloc.start()
    plan = pack(corpus, 2048)
    kept, peak = (round(x / 2**20) for x in tracemalloc.get_traced_memory())
    sizes = {"samples": corpus.pairs, "sequences": plan.count}
    return sizes | {"cpu_seconds": round(seconds, 2), "kept_mib": kept, "peak_mib": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "packing.json")
    arguments, rng, padding = parser.parse_args(), np.random.default_rng(0), {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, draw) in enumerate(LENGTHS.items()):
            corpus = pairs_of(draw(rng, SAMPLES), Path(scratch, str(number)))
            padding[name] = {x: round(100 * pack(corpus, x).padding, 2) for x in SEQUENCES}
            print(name, padding[name], flush=True)
        plan = cost_of_plan(pairs_of(rng.integers(20, 201, MANY), Path(scratch, "many")))
    print(plan)
    write_results(arguments.out, {"padding_percent": padding, "plan": plan})


if __name__ == "__main__":
    main()
