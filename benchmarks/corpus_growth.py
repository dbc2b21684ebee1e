"""CPU time and peak memory of preparing, opening and sampling a corpus, and one ten times as large.

python benchmarks/corpus_growth.py [--out FILE]
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from rich.console import Console

from common import RESULTS, in_own_process, write_results
from jaxmp.data import indexed, objectives, supervised
from jaxmp.data.batches import Batches
from jaxmp.data.corpus import open_corpus
from jaxmp.data.prepare import prepare
from jaxmp.data.records import Reading
from jaxmp.data.sources import find_sources
from jaxmp.data.text import read_text
from jaxmp.data.tokenizer import ByteTokenizer

VOCABULARY, BATCHES, BATCH, LENGTH = 50257, 50, 32, 1024
RUNS = 3


def passages(count, size=1000):
    library = "".join(read_text(file) for file in find_sources([]).texts[:100])
    distinct = [library[start : start + size] for start in range(0, len(library) - size, size)]
    return itertools.islice(itertools.cycle(distinct), count)


def one_file(name, count, line):
    def write(folder, scale):
        with (folder / name).open("w", encoding="utf-8") as file:
            file.writelines(map(line, passages(count * scale)))

    return write


def small_files(folder, scale):
    for number, text in enumerate(passages(1000 * scale)):
        (folder / f"{number}.txt").write_text(text, "utf-8")


def write_dataset(prefix, documents):
    noise = np.random.default_rng(0)
    with indexed.Writer(prefix, VOCABULARY) as writer:
        for _ in range(documents):
            writer.add(noise.integers(VOCABULARY, size=1000))
            writer.end_sequence()
            writer.end_document()
        writer.finish()


def shards(folder, scale):
    for number in range(40 * scale):
        write_dataset(folder / str(number), 250)


def as_pair(text):
    return json.dumps({"input": text[:150], "output": text[150:200]}) + "\n"


CORPORA = {  # Named by their size at scale 1.
    "text, 10 MB": one_file("a.txt", 10_000, str),
    "text with no blank, 10 MB": one_file("a.txt", 10_000, lambda _: "x" * 1000),
    "JSON Lines, 10,000 texts": one_file(
        "a.jsonl", 10_000, lambda x: json.dumps({"text": x}) + "\n"
    ),
    "JSON Lines, 10,000 pairs": one_file("a.jsonl", 10_000, as_pair),
    "1,000 files of 1 kB": small_files,
    ".bin, 50 million tokens": lambda folder, scale: write_dataset(folder / "a", 50_000 * scale),
    "40 .bin shards": shards,
}


def peak_mib():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def seconds(data, prefix):
    """Text is prepared first. `jaxmp train` on text does the same, into a temporary file."""
    start = time.process_time()
    if (sources := find_sources([data])).texts:
        prepare(sources, ByteTokenizer(), data := prefix, Reading(), Console(quiet=True))
    corpus = open_corpus(find_sources([data]), None, vocab_size=VOCABULARY)
    corpus.fingerprint()
    if corpus.pairs:
        objective = supervised.DecoderPairs(corpus, LENGTH, end=0)
    else:
        objective = objectives.NextToken(corpus, LENGTH)
    opened = time.process_time()
    batches = Batches(objective, size=BATCH, val_fraction=0.02, seed=0)
    for step in range(BATCHES):
        batches.training(step)
    return opened - start, time.process_time() - opened


def measure(folder):
    imported = peak_mib()
    runs = [seconds(folder / "corpus", folder / f"out{n}") for n in range(RUNS)]
    opening, sampling = np.median(runs, axis=0).tolist()
    return {
        "prepare_and_open_s": round(opening, 3),
        "batch_ms": round(1000 * sampling / BATCHES, 1),
        "peak_mib": round(peak_mib()),
        "beyond_imports_mib": round(peak_mib() - imported, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "corpus_growth.json")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments, rows = parser.parse_args(), {}
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    for name, write in CORPORA.items():
        rows[name] = row = {}
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as scratch:
                (folder := Path(scratch, "corpus")).mkdir()
                write(folder, scale)
                row[f"{scale}x"] = in_own_process(__file__, "--measure", scratch)
        row["growth"] = {
            x: round(row["10x"][x] / row["1x"][x], 2)
            for x in ("prepare_and_open_s", "batch_ms", "peak_mib")
        }
        print(name, row, flush=True)
    write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
