"""Speed and peak memory of reading each file format, at one size and at ten times that.

python benchmarks/record_formats.py [--out FILE]
"""

import argparse
import bz2
import csv
import gzip
import json
import lzma
import tempfile
import time
from pathlib import Path

import numpy as np

from common import RESULTS, in_own_process, write_results
from corpus_growth import peak_mib
from jaxmp.data.documents import Documents
from jaxmp.data.records import Reading
from jaxmp.data.sources import find_sources

COUNT, CHARACTERS = 10_000, 1000


def write_files(folder, count):
    """Writes the same pairs in each format. Their text is random, so that nothing packs it away."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    noise = np.random.default_rng(0)
    texts = [noise.bytes(CHARACTERS // 2).hex() for _ in range(count)]
    pairs = [{"prompt": text[:700], "completion": text[700:]} for text in texts]
    (lines := folder / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in pairs))
    (folder / "a.json").write_text(json.dumps(pairs))
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([pairs[0], *(x.values() for x in pairs)])
    pq.write_table(pa.Table.from_pylist(pairs), folder / "a.parquet")  # This is one row group.
    # Packing is slow, so a larger file repeats the stream of the smallest.
    part = lines.read_bytes()[: lines.stat().st_size * COUNT // count]
    streams = {
        "gz": gzip.compress(part, 1),
        "zst": pa.compress(part, "zstd", asbytes=True),
        "xz": lzma.compress(part, preset=0),
        "bz2": bz2.compress(part, 1),
    }
    for suffix, stream in streams.items():
        (folder / f"a.jsonl.{suffix}").write_bytes(stream * (count // COUNT))


def measure(path):
    imported, start = peak_mib(), time.process_time()
    pairs = sum(x.ends_document for x in Documents(find_sources([path]), Reading(), int))
    return {
        "pairs": pairs,
        "cpu_s": round(time.process_time() - start, 2),
        "beyond_imports_mib": round(peak_mib() - imported),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "record_formats.json")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments, rows = parser.parse_args(), {}
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            write_files(Path(scratch), COUNT * scale)
            for path in sorted(Path(scratch).iterdir()):
                row = in_own_process(__file__, "--measure", path)
                rows.setdefault(path.name.removeprefix("a."), {})[f"{scale}x"] = row
                print(path.name, row, flush=True)
    write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
