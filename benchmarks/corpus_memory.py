"""The peak resident memory of `jaxmp prepare` and `jaxmp train`, on 10 MB and on 1 GB of text.

python benchmarks/corpus_memory.py [--tokenizer NAME] [--out FILE]
"""

import argparse
import tempfile
from pathlib import Path

from common import RESULTS, in_own_process, write_results
from jaxmp.data.sources import find_sources
from jaxmp.data.text import read_text

SIZES = {"10 MB": 10**7, "1 GB": 10**9}
TRAIN = ["train", "--steps", "1000", "--sample-bytes", "0", "--cpu-devices", "1"]


# The process reads its own peak: what wait4 reports would start from this one's.
PROGRAM = """
import jaxmp.cli, pathlib
assert jaxmp.cli.main() == 0
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def peak_mib(*arguments):
    return round(in_own_process("-c", PROGRAM, *arguments) / 1024)


def write_text(path, size):
    """The standard library over and over, as one file and so one document."""
    with path.open("w") as file:
        while file.tell() < size:
            for source in find_sources([]).texts:
                if file.tell() < size:
                    file.write(read_text(source))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "corpus_memory.json")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments, rows = parser.parse_args(), {}
    for name, size in SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            text, prefix, run = (Path(scratch, x) for x in ("text.txt", "bytes", "run"))
            write_text(text, size)
            named = ("--tokenizer", arguments.tokenizer, "--out", f"{prefix}.named")
            rows[name] = {
                "prepare bytes": peak_mib("prepare", text, "--out", prefix),
                f"prepare {arguments.tokenizer}": peak_mib("prepare", text, *named),
                "train on text": peak_mib(*TRAIN, "--data", text, "--out", run / "text"),
                "train on .bin": peak_mib(*TRAIN, "--data", prefix, "--out", run / "bin"),
            }
        print(name, rows[name], flush=True)
    write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
