"""Compiles the training step for 8 H100s, and reads memory and communication from the programs.

python benchmarks/compile_for_8_gpus.py [--out FILE] [--jobs N] [--only NAME...]

Nothing runs. With an H100 the programs hold cuDNN attention and the Pallas kernel. With no GPU,
install jax[cuda13] and set JAX_PLATFORMS=cpu; they then hold XLA's attention and Adam.
"""

import argparse
import collections
import concurrent.futures
import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import topologies

import hlo
import jaxmp
from common import RESULTS, in_own_process, write_results
from jaxmp.models import GPT, GPTConfig

MICRO_BATCH = 4


class Program(NamedTuple):
    data: int
    tensor: int
    pipeline: int
    microbatches: int = 4
    virtual_stages: int = 1
    sequence_parallel: bool = False
    layers: int = 12


PROGRAMS = {
    "8x1x1": Program(8, 1, 1),
    "8x1x1, 32 microbatches": Program(8, 1, 1, 32),
    "4x2x1": Program(4, 2, 1),
    "4x2x1 sequence": Program(4, 2, 1, sequence_parallel=True),
    "2x2x2": Program(2, 2, 2),
    "2x2x2, 32 microbatches": Program(2, 2, 2, 32),
    "2x2x2 sequence": Program(2, 2, 2, sequence_parallel=True),
    "2x2x2 interleaved": Program(2, 2, 2, 4, 2),
    "2x2x2 interleaved, 32 microbatches": Program(2, 2, 2, 32, 2),
    "2x1x4": Program(2, 1, 4),
    "2x1x4, 8 microbatches": Program(2, 1, 4, 8),
    "2x1x4, 32 microbatches": Program(2, 1, 4, 32),
    "2x2x2, 24 layers": Program(2, 2, 2, layers=24),
    "2x2x2 sequence, 24 layers": Program(2, 2, 2, sequence_parallel=True, layers=24),
}


def compile_program(program):
    on_a_gpu = jax.default_backend() == "gpu"
    target = (
        {} if on_a_gpu else {"target_config": Path(__file__).with_name("h100.pbtxt").read_text()}
    )
    devices = topologies.get_topology_desc(platform="cuda", topology="1x1x8", **target).devices
    mesh = jaxmp.make_mesh(*program[:3], devices=devices)
    config = GPTConfig(layers=program.layers, attention="cudnn" if on_a_gpu else "xla")
    policy = jaxmp.Policy.from_name("bf16-O2")
    step = jaxmp.make_train_step(
        lambda: GPT(config, policy=policy, rngs=nnx.Rngs(0)),
        jaxmp.adamw(6e-4, shard_axis="data", clip_norm=1.0, skip_nonfinite=True),
        mesh,
        microbatches=program.microbatches,
        virtual_stages=program.virtual_stages,
        sequence_parallel=program.sequence_parallel,
    )
    rows = MICRO_BATCH * program.microbatches * program.data
    tokens = jax.ShapeDtypeStruct((rows, config.sequence_length), jnp.int32)
    start = time.perf_counter()
    compiled = step.lower(step.abstract_state(), {"ids": tokens, "targets": tokens}).compile()
    return compiled, mesh, time.perf_counter() - start


def measure(program):
    compiled, mesh, seconds = compile_program(program)
    text = compiled.as_text()
    found = hlo.collectives(text, mesh)
    # Smaller ones are the token count, the loss and the norm.
    over_data = [c for c in found if "data" in c.axes and c.bytes > 64]
    reductions = [c for c in over_data if c.kind != "all-gather"]
    by_stage = collections.defaultdict(list)
    for c in reductions:
        by_stage[c.computation].append(c)
    activation = MICRO_BATCH * GPTConfig.sequence_length * GPTConfig.hidden * 2
    per_pass = collections.defaultdict(collections.Counter)
    for c in found:
        if c.axes == ("tensor",) and c.dtypes == {"bf16"} and c.bytes >= activation:
            # XLA may launch two of them together, so they are counted by size.
            per_pass[c.computation][c.kind] += c.bytes // activation
    return {
        "compile_s": round(seconds, 1),
        "temporary_mib": round(compiled.memory_analysis().temp_size_in_bytes / 2**20),
        "cudnn_and_pallas": "cudnn$fmha" in text and "mosaic_gpu" in text,
        "overlapped_share": hlo.overlapped_share(reductions),
        "overlapped_share_by_stage": list(map(hlo.overlapped_share, by_stage.values())),
        "reductions": len(reductions),
        "reduced_mib": round(sum(c.bytes for c in reductions) / 2**20),
        "trips_of_loops_with_data_traffic": sorted(
            {c.loop_trips for c in found if "data" in c.axes and c.loop_trips}
        ),
        "gather_dtypes": sorted({t for c in over_data if c.kind == "all-gather" for t in c.dtypes}),
        "shared_sum_mib": round(
            sum(c.bytes for c in found if c.kind == "all-reduce" and "pipeline" in c.axes) / 2**20
        ),
        "tensor_collectives_by_computation": list(map(dict, per_pass.values())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "compile_for_8_gpus.json")
    parser.add_argument("--jobs", type=int, default=1, help="programs to compile side by side")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--print", choices=PROGRAMS, help="print one program's result")
    arguments = parser.parse_args()
    if arguments.print:
        print(json.dumps(measure(PROGRAMS[arguments.print])))
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    def one(name):
        result = in_own_process(__file__, "--print", name)
        print(name, result, flush=True)
        return result

    with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        results = dict(zip(arguments.only, pool.map(one, arguments.only), strict=True))
    write_results(arguments.out, {"jobs": arguments.jobs, **results})


if __name__ == "__main__":
    main()
