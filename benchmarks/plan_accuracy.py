"""The memory and the step time of `jaxmp plan` beside what an H100 needs.

python benchmarks/plan_accuracy.py [--out FILE] [--compile [FLAGS...]] [--jobs N]

It plans each of jaxmp's rows in train_step.py, whose peaks and times it reads from that script's
results, and each of the cases below, whose peaks it keeps from its own. That needs no GPU.
--compile needs an H100: it compiles the cases, or only those given, and takes XLA's buffer
assignment for the peak.
"""

import argparse
import concurrent.futures
import dataclasses
import json
import os
from pathlib import Path

import jax

from common import RESULTS, compile_for_h100s, device_bytes, in_own_process, stored_rows
from jaxmp.cli.settings import parse_train
from jaxmp.plan.estimate import estimate
from workloads import JAXMP, ROWS, configured, document_lengths

CASES = [
    "gpt-1.3b --micro-batch 2",
    "gpt-1.3b --model.checkpointing full",
    "gpt2-124m --global-batch 4",
    "gpt2-124m --model.checkpointing full",
    "gpt2-124m --global-batch 16 --model.checkpointing selective",
    "gpt2-124m --global-batch 4 --precision fp32",
    "gpt2-124m --global-batch 16 --precision bf16-O1",
    "gpt2-124m --global-batch 16 --precision fp16-O2",
    "llama-1b --model.checkpointing full --model.checkpointed-layers 8",
    "gpt2-124m --global-batch 128 --micro-batch 8 --mesh.data 8 --optimizer.no-zero",
    "gpt2-124m --micro-batch 2 --mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2 "
    "--mesh.sequence-parallel --mesh.virtual-stages 2",
    "gpt2-124m --mesh.data 4 --mesh.tensor 2",
    "gpt3-175b --model.layers 32",
    "t5-41b --model.layers 8",
    "llama-8b --global-batch 1024 --zero-stage 1 --optimizer.name muon --mesh.data 32 "
    "--mesh.tensor 2 --mesh.sequence-parallel",
]


def compiled_gib(case):
    config = parse_train(case.split())
    mesh = dataclasses.replace(config.mesh, data=config.mesh.data or 1)
    return device_bytes(compile_for_h100s(dataclasses.replace(config, mesh=mesh))[0]) / 2**30


def compared(name, config, peak, step_ms=None):
    """Prints and returns a case's figures. One that was only compiled has no `step_ms`."""
    document = round(document_lengths(1000).mean()) if "short documents" in name else None
    plan = estimate(config, document=document)
    planned, planned_ms = plan.memory.total / 2**30, plan.time.step_seconds * 1e3
    figures = {"peak_gib": peak, "planned_gib": planned, "error": planned / peak - 1}
    if step_ms:
        figures |= {"step_ms": step_ms, "planned_ms": planned_ms}
        figures["time_error"] = planned_ms / step_ms - 1
    row = {"how": "run" if step_ms else "compiled"} | {k: round(x, 3) for k, x in figures.items()}
    print(name, row, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "plan_accuracy.json")
    parser.add_argument("--compile", nargs="*", metavar="FLAGS")
    parser.add_argument("--jobs", type=int, default=8, help="cases to compile side by side")
    parser.add_argument("--only", metavar="FLAGS", help="print one case's compiled GiB")
    arguments = parser.parse_args()
    if arguments.only:
        print(compiled_gib(arguments.only))
        return
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    stored = stored_rows(arguments.out, ["cases"]).get("cases", {})
    peaks = {case: row["peak_gib"] for case, row in stored.items() if row["how"] == "compiled"}
    if arguments.compile is not None:
        cases = arguments.compile or CASES
        with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
            found = pool.map(lambda case: in_own_process(__file__, f"--only={case}"), cases)
            peaks |= dict(zip(cases, found, strict=True))
    results, runs = {}, stored_rows(RESULTS / "train_step.json", ROWS)
    for name in (name for name, row in ROWS.items() if row.side == JAXMP and name in runs):
        with configured(name) as config:
            results[name] = compared(name, config, runs[name]["peak_gib"], runs[name]["step_ms"])
    for case, peak in peaks.items():
        results[case] = compared(case, parse_train(case.split()), peak)
    arguments.out.write_text(json.dumps({"cases": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
