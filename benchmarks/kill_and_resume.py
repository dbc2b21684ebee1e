"""Kills `jaxmp train` at random moments, and compares the result with an uninterrupted run.

    python benchmarks/kill_and_resume.py --kills 50

Each run is a small GPT with dropout, in bf16-O2 with ZeRO on two virtual CPU devices. One has AdamW
and one corpus. The other has Muon, a blend of three and a batch that grows twice.
"""

import argparse
import collections
import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
from orbax.checkpoint import v1 as ocp

from common import RESULTS, stored_rows, write_results

MOMENTS = ("during a save", "after a step", "during a save", "at any time")
FLAGS = (
    "--cpu-devices 2 --steps 400 --checkpoint-every 10 --eval-every 25 --sample-bytes 0 "
    "--global-batch 8 --model.hidden 64 --model.sequence-length 32 --model.dropout 0.1"
)
CORPORA = "email", "json", "asyncio"  # These are folders of Python's standard library.
RUNS = {
    "AdamW": "",
    "Muon, blended": "--optimizer.name muon --optimizer.schedule wsd --data-weights 5 1 3 "
    "--ramp-batches 2 4 --ramp-steps 95 205 --micro-batch 1 --keep-every 100",
}


def command(arguments, out):
    return [sys.executable, "-m", "jaxmp", "train", *arguments, "--out", str(out)]


def run_to_the_end(arguments, out):
    subprocess.run(command(arguments, out), check=True, stdout=subprocess.DEVNULL)


def kill_and_resume(folder, arguments, kills, *, seed=0, finish=run_to_the_end):
    """Returns how many kills found the run in which state, and what differs from a whole run."""
    generator, found = random.Random(seed), collections.Counter()
    start = time.monotonic()
    finish(arguments, folder / "whole")
    lifetime, runs = (time.monotonic() - start) / 2, [folder / "killed-0"]
    while found.total() < kills:
        moment = MOMENTS[found.total() % len(MOMENTS)]
        delay = generator.uniform(0, lifetime if moment == "at any time" else 0.3)
        if state := _kill(arguments, runs[-1], moment, delay, generator):
            found[state] += 1
        else:
            runs.append(folder / f"killed-{len(runs)}")
    finish(arguments, runs[-1])
    return dict(found), {run.name: _differences(run, folder / "whole") for run in runs}


def _kill(arguments, out, moment, delay, generator):
    """Where the kill found the run, or None if the run ended first."""
    before = _step(out), _unfinished(out)
    has_come = {
        "at any time": lambda: True,
        "after a step": lambda: _step(out) > before[0],
        "during a save": lambda: _unfinished(out) - before[1],
    }[moment]
    with subprocess.Popen(command(arguments, out), stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not has_come():
                time.sleep(0.002)
            # A save is short, so its early moments need their share.
            time.sleep(delay * (generator.random() if moment == "during a save" else 1))
        finally:
            process.kill()
    if process.returncode > 0:
        raise RuntimeError(f"The run in {out} did not resume.")
    if process.returncode == 0:
        return None
    if _unfinished(out) - before[1]:
        return "writing or deleting a checkpoint"
    if _step(out) == before[0]:
        return "starting"
    return "between saves"


def _step(out):
    return len((out / "metrics.jsonl").read_bytes().splitlines()) if any(out.glob("*.jsonl")) else 0


def _unfinished(out):
    """With their times, since a save that is repeated has the same name."""
    try:
        return {(x.name, x.stat().st_mtime_ns) for x in out.glob("checkpoints/*.*")}
    except FileNotFoundError:
        return set()


def _differences(run, whole):
    """The steps whose metrics differ, the last checkpoint's arrays that do, and lost saves."""
    timed = "tokens_per_second", "model_flops_per_second", "mfu"
    rows = [
        [json.loads(line) | dict.fromkeys(timed) for line in lines.splitlines()]
        for lines in ((out / "metrics.jsonl").read_text() for out in (run, whole))
    ]
    steps = [b["step"] for a, b in zip(*rows, strict=True) if a != b]
    last = f"checkpoints/{len(rows[1])}"
    types = ocp.metadata(whole / last).metadata
    like = {name: np.zeros(x.shape, x.dtype) for name, x in types.items()}
    ours, theirs = (ocp.load(out / last, like) for out in (run, whole))
    arrays = [name for name in like if ours[name].tobytes() != theirs[name].tobytes()]
    kept = [json.loads((out / "run.json").read_text())["kept"] for out in (run, whole)]
    lost = [f"kept {x}" for x in kept[1] if x not in kept[0] or not any(run.glob(f"*/{x}"))]
    return steps + arrays + lost + [path.name for path in run.glob("checkpoints/damaged-*")]


def write_corpora(folder):
    for name in CORPORA:
        files = sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py"))
        (path := folder / f"{name}.txt").write_bytes(b"".join(map(Path.read_bytes, files)))
        yield str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=RESULTS / "kill_and_resume.json")
    options = parser.parse_args()
    results = stored_rows(options.out, RUNS)
    for name in options.runs:
        flags = f"{FLAGS} {RUNS[name]}".strip()
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch  # The compilation cache is on, as for a user.
            data = ["--data", *write_corpora(Path(scratch))] if "--data-weights" in flags else []
            found, differences = kill_and_resume(
                Path(scratch), [*flags.split(), *data], options.kills, seed=options.seed
            )
        results[name] = {"flags": flags, "kills": found, "differences": differences}
        write_results(options.out, results)
    print(json.dumps(results, indent=1))
    return any(any(row["differences"].values()) for row in results.values())


if __name__ == "__main__":
    sys.exit(main())
