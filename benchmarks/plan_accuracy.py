"""The total of `jaxmp plan` beside an H100's peak memory in `jaxmp train`.

python benchmarks/plan_accuracy.py [--out FILE] [--case FLAGS]... [--replan]

Each case has its own process. They compile side by side, and then train a few steps, as many at
once as fit. A case on a mesh is only compiled, for that many H100s. Other cases in the file stay.
--replan needs no GPU: it keeps the file's measurements, and works out their plans again.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import jax

from common import RESULTS, compile_for_h100s, device_bytes, peak_gib, train_in_turn, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.plan.estimate import estimate
from turns import READY, TAKES_TURNS

CASES = [
    "gpt-1.3b",
    "gpt-1.3b --micro-batch 2",
    "gpt-1.3b --model.checkpointing full",
    "gpt2-124m",
    "gpt2-124m --global-batch 4",
    "gpt2-124m --model.checkpointing full",
    "gpt2-124m --global-batch 16 --model.checkpointing selective",
    "gpt2-124m --global-batch 4 --precision fp32",
    "gpt2-124m --global-batch 16 --precision bf16-O1",
    "gpt2-124m --global-batch 16 --precision fp16-O2",
    "gpt2-124m --global-batch 4 --model.attention-dropout 0.1",
    "llama-1b",
    "llama-1b --model.checkpointing full --model.checkpointed-layers 8",
    "t5-220m --global-batch 24",
    "bert-base --global-batch 24",
    "gpt2-124m --global-batch 128 --micro-batch 8 --mesh.data 8 --optimizer.no-zero",
    "gpt2-124m --micro-batch 2 --mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 "
    "--mesh.sequence-parallel --mesh.virtual-stages 2",
    "gpt2-124m --mesh.data 4 --mesh.tensor 2",
    "gpt3-175b --model.layers 32",
    "t5-41b --model.layers 8",
]
# The presets themselves also evaluate.
SHORT, EVALUATING, NOT_EVALUATING = "--steps 3", "--eval-batches 1", "--val-fraction 0"
ROOM_GIB = 56
"""For those that train. Those that wait hold some memory too."""
GROWTH = 1.5
"""An allocator that grows takes more from the GPU than it hands out."""


def measure(case):
    config = parse_train(case.split())
    if config.mesh.data:
        row = {"how": "compiled", "peak_gib": device_bytes(compile_for_h100s(config)[0]) / 2**30}
    else:
        train_in_turn(f"{case} {SHORT} {NOT_EVALUATING if ' ' in case else EVALUATING}".split())
        row = {"how": "run", "peak_gib": peak_gib()}
    device = jax.devices()[0]
    limit = device.memory_stats()["bytes_limit"] / 2**30
    return row | {"device": device.device_kind, "default_limit_gib": round(limit, 2)}


def planned_gib(case):
    return estimate(parse_train(case.split())).memory.total / 2**30


def compared(row, planned):
    peak = round(row["peak_gib"], 3)
    error = round(planned / peak - 1, 3)
    return row | {"peak_gib": peak, "planned_gib": round(planned, 3), "error": error}


class Room:
    """Lets cases train while their sum fits, and a larger one alone."""

    def __init__(self):
        self._taken, self._changed = [], threading.Condition()

    @contextlib.contextmanager
    def taking(self, gib):
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or sum(self._taken) + gib <= ROOM_GIB)
            self._taken.append(gib)
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove(gib)
                self._changed.notify_all()


def measured(cases):
    """Yields each case as it ends, with its row, or None if it failed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment, room, one_plan_at_a_time = os.environ | TAKES_TURNS, Room(), threading.Lock()
    processes = {
        case: subprocess.Popen(
            [sys.executable, __file__, f"--only={case}"], env=environment, **pipes
        )
        for case in cases
    }

    def finish(case):
        process, lines = processes[case], []
        with one_plan_at_a_time:
            planned = planned_gib(case)
        with contextlib.ExitStack() as turn:
            for line in process.stdout:
                lines.append(line)
                if line == f"{READY}\n":
                    turn.enter_context(room.taking(GROWTH * planned))
                    print(file=process.stdin, flush=True)
            return None if process.wait() else compared(json.loads(lines[-1]), planned)

    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        jobs = {pool.submit(finish, case): case for case in cases}
        for job in concurrent.futures.as_completed(jobs):
            if error := job.exception():
                traceback.print_exception(error)
                processes[jobs[job]].kill()
            yield jobs[job], None if error else job.result()


def measured_or_tried_again(cases):
    """A case may have failed only because the others held the GPU's memory."""
    failed = []
    for case, row in measured(cases):
        if row is None:
            failed.append(case)
        else:
            yield case, row
    if failed:
        print(f"Trying again: {'; '.join(failed)}.", flush=True)
        yield from measured(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "plan_accuracy.json")
    parser.add_argument("--case", action="append", metavar="FLAGS", help="in place of the list")
    parser.add_argument("--replan", action="store_true")
    parser.add_argument("--only", metavar="FLAGS", help="print one case's measurement")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(arguments.only)))
        return
    jax.config.update("jax_platforms", "cpu")
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {"cases": {}}
    if arguments.replan:
        rows = [(case, compared(row, planned_gib(case))) for case, row in results["cases"].items()]
    else:
        results.pop("versions", None)
        rows = measured_or_tried_again(arguments.case or CASES)
    failed = []
    for case, row in rows:
        if row is None:
            failed.append(case)
            continue
        results |= {key: row.pop(key) for key in ("device", "default_limit_gib") if key in row}
        results["cases"][case] = row
        print(case, row, flush=True)
        write_results(arguments.out, results)
    if failed:
        raise SystemExit(f"These failed, with the errors above: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
