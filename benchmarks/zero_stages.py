"""Compiles gpt-1.3b at each ZeRO stage for 8 H100s, and compares memory with the plan's.

python benchmarks/zero_stages.py [--out FILE] [--jobs N] [--replan]

Nothing runs, but it takes one H100, so that the programs hold cuDNN and the Pallas kernels.
--replan needs no GPU: it keeps the file's measurements, and works out their plans again.
"""

import argparse
import concurrent.futures
import json
import os
from pathlib import Path

import jax

import hlo
from common import RESULTS, compile_for_h100s, device_bytes, in_own_process, write_results
from jaxmp.cli.settings import parse_train
from jaxmp.plan.estimate import estimate

FOUR = "--global-batch 32 --micro-batch 1"
LARGER = "--global-batch 128 --micro-batch 4"
CASES = [
    *(f"gpt-1.3b --mesh.data 8 {FOUR} --zero-stage {stage}" for stage in (1, 2, 3)),
    *(f"gpt-1.3b --mesh.data 8 {LARGER} --zero-stage {stage}" for stage in (1, 3)),
    *(f"gpt-1.3b --mesh.data 8 --zero-stage {stage}" for stage in (1, 3)),
    f"gpt-1.3b --mesh.data 8 {LARGER} --model.checkpointing full --zero-stage 3",
    "gpt-1.3b --mesh.data 7 --global-batch 28 --micro-batch 1 --zero-stage 3",
    f"gpt-1.3b --mesh.data 4 --mesh.tensor 2 --mesh.sequence-parallel {FOUR} --zero-stage 3",
    *(f"gpt-1.3b --mesh.data 4 --mesh.pipeline 2 {FOUR} --zero-stage {stage}" for stage in (2, 3)),
    "t5-220m --mesh.data 8 --micro-batch 4 --zero-stage 3",
]


def measure(case):
    compiled, mesh = compile_for_h100s(parse_train([*case.split(), "--model.attention", "cudnn"]))
    text = compiled.as_text()
    # Smaller ones are the token count, the loss and the norm.
    found = [c for c in hlo.collectives(text, mesh) if "data" in c.axes and c.bytes > 64]
    return {
        "total_mib": round(device_bytes(compiled) / 2**20),
        "temporary_mib": round(compiled.memory_analysis().temp_size_in_bytes / 2**20),
        "gathers_overlapped": hlo.overlapped_share([c for c in found if c.kind == "all-gather"]),
        "reductions_overlapped": hlo.overlapped_share([c for c in found if c.kind != "all-gather"]),
        "cudnn_and_pallas": "cudnn$fmha" in text and "mosaic_gpu" in text,
    }


def with_plan(case, row):
    plan = estimate(parse_train(case.split()))
    planned = round(plan.memory.total / 2**20)
    return row | {
        "parameters": plan.parameters,
        "planned_mib": planned,
        "plan_error": round(planned / row["total_mib"] - 1, 3),
        "sent_over_data_mib": round(plan.sent["data"] / 2**20),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "zero_stages.json")
    parser.add_argument("--jobs", type=int, default=1, help="programs to compile side by side")
    parser.add_argument("--replan", action="store_true")
    parser.add_argument("--only", metavar="FLAGS", help="print one case's result")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(with_plan(arguments.only, measure(arguments.only))))
        return
    if arguments.replan:
        jax.config.update("jax_platforms", "cpu")
        results = json.loads(arguments.out.read_text())
        cases = {case: with_plan(case, row) for case, row in results["cases"].items()}
        write_results(arguments.out, results | {"cases": cases})
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    rows = {}
    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = {pool.submit(in_own_process, __file__, f"--only={case}"): case for case in CASES}
        for job in concurrent.futures.as_completed(jobs):
            if not job.exception():
                rows[jobs[job]] = job.result()
                print(jobs[job], job.result(), flush=True)
                write_results(arguments.out, {"cases": {x: rows[x] for x in CASES if x in rows}})
    if failed := [case for case in CASES if case not in rows]:
        raise SystemExit(f"These failed, with the errors above: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
