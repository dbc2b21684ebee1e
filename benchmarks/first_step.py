"""Seconds from starting `jaxmp train` to its first step's end, with an empty cache and then again.

python benchmarks/first_step.py [PRESET...] [--out FILE]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import RESULTS, write_results


def seconds(preset, cache):
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "jaxmp", "train", preset, "--out", out]
        start, metrics = time.perf_counter(), Path(out, "metrics.jsonl")
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    raise SystemExit(f"jaxmp train {preset} ended before its first step.")
                time.sleep(0.02)
            taken = time.perf_counter() - start
            process.kill()
    return round(taken, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["gpt2-124m"])
    parser.add_argument("--out", type=Path, default=RESULTS / "first_step.json")
    arguments, results = parser.parse_args(), {}
    for preset in arguments.presets:
        with tempfile.TemporaryDirectory() as cache:
            results[preset] = {"cold_s": seconds(preset, cache), "cached_s": seconds(preset, cache)}
            size = sum(x.stat().st_size for x in Path(cache).rglob("*") if x.is_file())
        results[preset]["cache_mib"] = round(size / 2**20, 1)
        print(preset, results[preset], flush=True)
    write_results(arguments.out, results)


if __name__ == "__main__":
    main()
