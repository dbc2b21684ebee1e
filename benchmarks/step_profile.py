"""Where a step spends its time on the GPU: the profiler's kernels, summed by group.

python benchmarks/step_profile.py [ROW] [--out FILE]

ROW is one of jaxmp's rows of train_step.py. Other rows stay in the file as they are.
"""

import argparse
import collections
import re
import sys
from pathlib import Path

import jax

import jaxmp
from common import RESULTS, compile_ahead, kernel_ms, stored_rows, write_results
from jaxmp.trainer import gpu_memory
from jaxmp.trainer.startup import RunSetup
from turns import finish, start_timing, wait_for_turn
from workloads import JAXMP, ROUNDS, ROWS, configured

GROUPS = {
    "cuDNN's attention": "cudnn|fmha|sdpa",
    "jaxmp's attention": "jaxmp_attention",
    "cuBLAS's FP8 matmuls": "nvjet_(sm90_)?[qr]|e4m3|e5m2",
    "cuBLAS's matmuls": "nvjet|gemm|cutlass|cublas",
    "The MLP's kernels": "jaxmp_activation",
    "FP8 casts, with the MLP's activation": "jaxmp_fp8",
    "Norms, with the residual sums": "jaxmp_norm",
    "Rotary positions": "jaxmp_rotary",
    "Cross entropy": "jaxmp_(cross_entropy|softmax|dlogits)",
    "Adam": "jaxmp_Adam",
    "jaxmp's other kernels": "jaxmp_",
    "XLA's fusions and copies": "",
}


def profile(config):
    """Returns each kernel's time in a step, over a round of steps that follows a warm-up."""
    setup, calls = RunSetup(config), config.steps // ROUNDS
    step, batches = setup.step, map(setup.batches().training, range(config.steps))
    ready = [step.read_batch(config.global_batch, lambda _, x=x: x) for x in batches]

    def advance(state):
        return step(state, ready.pop(0))[0]

    with jaxmp.nn.use_kernels(config.kernels):
        compile_ahead(step, setup.mesh, ready[0])
        wait_for_turn(timed=False)
        state = step.init()
        start_timing()
        for _ in range(calls):
            state = advance(state)
        return kernel_ms(advance, jax.block_until_ready(state), calls)[0]


def main():
    names = [name for name, row in ROWS.items() if row.side == JAXMP]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", choices=names, default=names[0], metavar="ROW")
    parser.add_argument("--flags", default="", help="more flags of `jaxmp train`")
    parser.add_argument("--out", type=Path, default=RESULTS / "step_profile.json")
    arguments, groups = parser.parse_args(), collections.Counter()
    with configured(arguments.row, arguments.flags) as config:
        gpu_memory.set_share(config.memory_fraction)
        kernels = profile(config)
    for kernel, ms in kernels.most_common():
        group = next(name for name, pattern in GROUPS.items() if re.search(pattern, kernel))
        groups[group] += ms
        if ms > kernels.total() / 200:
            print(f"{ms:7.2f} ms  {group}: {kernel[:80]}", file=sys.stderr)
    rounded = {group: round(ms, 1) for group, ms in groups.most_common()}
    result = {"total_ms": round(groups.total(), 1), "ms": rounded}
    write_results(arguments.out, stored_rows(arguments.out, ROWS) | {arguments.row: result})
    finish(result)


if __name__ == "__main__":
    main()
