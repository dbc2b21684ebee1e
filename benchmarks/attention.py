"""Attention alone, forward and backward in bf16: jaxmp's two fused kernels beside PyTorch's.

python benchmarks/attention.py [--out FILE] [--implementations NAME...]

On packed documents of 100 to 900 tokens the peer is FlexAttention, whose block mask is made
beforehand, since all layers share it. Otherwise it is SDPA with cuDNN. All cases are causal.
"""

import argparse
import functools
import math
import os
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from common import RESULTS, write_results
from jaxmp.nn.attention_impl import Operands, attention
from jaxmp.nn.attention_inputs import AttentionInputs
from turns import finish, wait_for_turn
from workloads import document_lengths

ROUND_SECONDS = 0.08
LARGEST_GIB = 24
"""An implementation that needs more for its temporary arrays is not run."""
TOLERANCE = 0.02
"""The two sides' results may differ by this share of their norm, which allows for bf16."""


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    head_size: int
    packed: bool = False
    dropout: float = 0.0

    def __str__(self):
        kind = (
            "documents" if self.packed else f"dropout {self.dropout}" if self.dropout else "plain"
        )
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        return f"{self.batch} x {self.length}, {heads}, {kind}"

    def segment_ids(self):
        tokens = self.batch * self.length
        ends = document_lengths(tokens // 100).cumsum()
        numbers = np.searchsorted(ends, np.arange(tokens), "right")
        return numbers.astype(np.int32).reshape(self.batch, self.length)

    def shapes(self):
        """Returns the shapes of the query, key and value, and of the output's gradient."""
        counts = self.heads, self.kv_heads, self.kv_heads, self.heads
        return [(self.batch, self.length, count, self.head_size) for count in counts]


CASES = [
    *(
        Case(2, 8192, 32, 8, size, **kind)
        for kind in ({"packed": True}, {}, {"dropout": 0.1})
        for size in (128, 64)
    ),
    Case(32, 1024, 12, 12, 64, dropout=0.1),
    Case(32, 1024, 12, 12, 64),
    Case(256, 128, 12, 12, 64),
    Case(8, 1024, 16, 16, 128),
    Case(8, 1024, 32, 32, 80),
]


def prepared(case, implementation):
    """Returns a function from a query, key, value and gradient to the output and its gradients.

    The result is None if it would take too much memory.
    """

    def both_passes(inputs, keys, query, key, value, grad):
        def forward(*qkv):
            return attention(
                Operands(*qkv, inputs),
                scale=case.head_size**-0.5,
                dropout_rate=case.dropout,
                dropout_keys=keys,
                implementation=implementation,
                causal=True,
            )

        output, backward = jax.vjp(forward, query, key, value)
        return output, *backward(grad)

    inputs = AttentionInputs(segment_ids=jnp.asarray(case.segment_ids()) if case.packed else None)
    keys = jax.random.split(jax.random.key(0), case.batch) if case.dropout else None
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in case.shapes()]
    # Tuning XLA's own attention would take most of the GPU, while another process has its turn.
    options = {"xla_gpu_autotune_level": 0}
    compiled = jax.jit(both_passes).lower(inputs, keys, *types).compile(options)
    fits = compiled.memory_analysis().temp_size_in_bytes < LARGEST_GIB * 2**30
    return functools.partial(compiled, inputs, keys) if fits else None


def seconds(launch, arrays, wait, calls):
    start = time.perf_counter()
    for _ in range(calls):
        results = launch(*arrays)
    wait(results)
    return (time.perf_counter() - start) / calls


def wall_ms(sides):
    """Returns each side's median. They alternate, so that all meet the power limit alike."""
    calls = {}
    for name, side in sides.items():
        seconds(*side, 1)
        calls[name] = math.ceil(ROUND_SECONDS / seconds(*side, 2))
    rounds = [{name: seconds(*sides[name], n) for name, n in calls.items()} for _ in range(4)]
    return {name: round(statistics.median(x[name] for x in rounds[1:]) * 1e3, 3) for name in sides}


def measure(case, peer, theirs, ours):
    """Times `theirs`, and each of `ours`, on the same random arrays. `peer` is torch_attention."""
    peer.wait(tensors := peer.random_arrays(case))
    arrays = list(map(jnp.from_dlpack, tensors))
    sides = {
        name: (launch, arrays, jax.block_until_ready) for name, launch in ours.items() if launch
    }
    ms = wall_ms({"peer": (theirs, tensors, peer.wait), **sides})
    row = {"peer": "FlexAttention" if case.packed else "cuDNN", "peer_ms": ms["peer"]}
    row |= dict.fromkeys(ours, f"needs more than {LARGEST_GIB} GiB")
    for name in sides:
        row[name] = {"ms": ms[name], "speed": round(ms["peer"] / ms[name], 3)}
        if not case.dropout:  # With it, the two sides draw other masks.
            error = peer.difference(jax.block_until_ready(ours[name](*arrays)), theirs(*tensors))
            row[name]["difference"] = round(error, 5)
            if not error < TOLERANCE:
                raise SystemExit(f"{case}: {name} differs from PyTorch by {error}.")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "attention.json")
    parser.add_argument("--implementations", nargs="+", default=["pallas", "cudnn"], metavar="NAME")
    arguments, sides, results = parser.parse_args(), {}, {}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs room too.
    import torch_attention as peer  # --help needs no PyTorch.

    for case in CASES:
        names = [name for name in arguments.implementations if name != "cudnn" or not case.dropout]
        ours = {name: prepared(case, name) for name in names}
        sides[case] = peer.prepared(case), ours
    wait_for_turn()
    for case in CASES:
        results[str(case)] = row = measure(case, peer, *sides[case])
        print(f"{case}: {row}", file=sys.stderr, flush=True)
        write_results(arguments.out, results)
    finish(results)


if __name__ == "__main__":
    main()
