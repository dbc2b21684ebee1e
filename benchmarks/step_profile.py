"""Where gpt2-124m's step spends its time on the GPU: the profiler's kernels, summed by group.

python benchmarks/step_profile.py [--out FILE]
"""

import argparse
import collections
import re
from pathlib import Path

import jax
import numpy as np

import jaxmp
from common import RESULTS, kernel_ms, wall_ms, write_results
from jaxmp.config.build import make_step
from jaxmp.config.presets import preset

GROUPS = {
    "cuDNN's attention": "cudnn|fmha|sdpa",
    "cuBLAS's matmuls": "nvjet|gemm|cutlass|cublas",
    "The MLP's two fused matmuls": "jaxmp_activation",
    "Norms, with the residual sums": "jaxmp_norm",
    "Cross entropy": "jaxmp_cross_entropy",
    "Adam": "jaxmp_Adam",
    "XLA's fusions and copies": "",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "step_profile.json")
    arguments, config = parser.parse_args(), preset("gpt2-124m")
    step = make_step(config, jaxmp.make_mesh())
    shape = config.global_batch, config.model.sequence_length + 1
    tokens = np.random.default_rng(0).integers(0, config.model.vocab_size, shape, np.int32)
    batch = jax.device_put({"ids": tokens[:, :-1], "targets": tokens[:, 1:]})

    def advance(state):
        return step(state, batch)[0]

    _, state = wall_ms(advance, step.init(), rounds=1)
    groups = collections.Counter()
    for kernel, ms in kernel_ms(advance, state)[0].most_common():
        group = next(name for name, pattern in GROUPS.items() if re.search(pattern, kernel))
        groups[group] += ms
        print(f"{ms:6.2f} ms  {group}: {kernel[:80]}")
    rounded = {group: round(ms, 1) for group, ms in groups.most_common()}
    write_results(arguments.out, {"total_ms": round(groups.total(), 1), "ms": rounded})


if __name__ == "__main__":
    main()
