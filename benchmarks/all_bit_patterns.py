"""Checks `split` and `join` on all 2^32 bit patterns, through XLA and through the Pallas kernel.

python benchmarks/all_bit_patterns.py [--out FILE] [--count N] [--interpret]

Each pattern is split, joined again, and also read as a (high, remainder) pair and joined. Making
the inputs, splitting, joining and judging are separate programs, so no compiler can cancel two.
"""

import argparse
import contextlib
import os
import time
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import bitcast_convert_type as view

import jaxmp
from common import RESULTS, peak_gib, write_results
from jaxmp_kernels import interpret_mode
from jaxmp_kernels.elementwise import map_in_place

ALL, CHUNK = 2**32, 2**26
HALF = 2**16
INFINITY, LEAST_NORMAL = 0x7F80, 0x0080  # As bf16.


def in_kernel(function):
    """`function` on the tiles of the kernel that also runs Adam and the accumulator."""

    def rule(_, operands, *__):
        return function(*operands), None

    def run(*operands):
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *operands))
        return map_in_place(rule, [blank], [operands], jnp.zeros(1))[0][0]

    return run


IMPLEMENTATIONS = {
    "xla": (jaxmp.split, jaxmp.join),
    "pallas": (in_kernel(jaxmp.split), in_kernel(jaxmp.join)),
}


def fields(bits):
    """The sign, and the upper and lower half of the magnitude. The checks work on these."""
    return [x.astype(jnp.int32) for x in (bits >> 31, bits // HALF % 2**15, bits % HALF)]


def is_nan(bits):
    return bits % jnp.uint32(2**31) > INFINITY * HALF


def number_classes(bits):
    """The first that holds is the pattern's class."""
    _, upper, lower = fields(bits)
    return {
        "nan": is_nan(bits),
        "infinity": upper == INFINITY,
        "zero": (upper == 0) & (lower == 0),
        "subnormal": upper < LEAST_NORMAL,
        "rounds to infinity": (upper == INFINITY - 1) & (lower >= HALF // 2),
        "exact in bf16": lower == 0,
        "tie": lower == HALF // 2,
        "rounds toward zero": lower < HALF // 2,
        "rounds away from zero": lower > HALF // 2,
    }


def check_split(bits, high, remainder):
    """The nearer bf16 neighbour, the outer one of a tie, and the distance from it. NaN stays."""
    sign, upper, lower = fields(bits)
    outward = HALF - lower <= lower
    high = view(high, jnp.uint16)
    right = high.astype(jnp.int32) == sign * 2**15 + upper + outward
    right &= remainder.astype(jnp.int32) == jnp.where(outward, lower - HALF, lower)
    return number_classes(bits), jnp.where(is_nan(bits), high % 2**15 > INFINITY, right)


def check_round_trip(bits, joined):
    joined = view(joined, jnp.uint32)
    return number_classes(bits), jnp.where(is_nan(bits), is_nan(joined), joined == bits)


def check_join(bits, joined):
    """`remainder` fp32 places outward of `high`, but never past zero or infinity."""
    sign, upper, lower = fields(bits)
    remainder = jnp.where(lower < HALF // 2, lower, lower - HALF)
    classes = {
        "nan": upper > INFINITY,
        "stale remainder of zero": (upper == 0) & (remainder < 0),
        "stale remainder of infinity": (upper == INFINITY) & (remainder > 0),
        "a pair that split returns": upper <= INFINITY,
    }
    magnitude = jnp.clip(upper * HALF + remainder, 0, INFINITY * HALF)
    joined = view(joined, jnp.uint32)
    found_sign, found_upper, found_lower = fields(joined)
    right = (found_sign == sign) & (found_upper * HALF + found_lower == magnitude)
    return classes, jnp.where(classes["nan"], is_nan(joined), right)


@jax.jit(static_argnums=0)
def tally(check, bits, *results):
    """For each class, its patterns and its mismatches; and the greatest pattern that is wrong."""
    classes, right = check(bits, *results)
    counts, left = {}, True
    for name, holds in classes.items():
        members, left = holds & left, ~holds & left
        counts[name] = members.sum(), (members & ~right).sum()
    return counts, jnp.where(right, 0, bits).max()


@jax.jit
def as_inputs(bits):
    high, remainder = (bits // HALF).astype(jnp.uint16), (bits % HALF).astype(jnp.uint16)
    return view(bits, jnp.float32), (view(high, jnp.bfloat16), view(remainder, jnp.int16))


def sweep(split, join, chunks):
    """The counts of each check and class, over `chunks` of uint32 patterns."""
    split, join = jax.jit(split), jax.jit(join)
    totals = defaultdict(lambda: defaultdict(lambda: {"patterns": 0, "mismatches": 0}))
    for bits in chunks:
        x, any_pair = as_inputs(bits)
        pair = split(x)
        found = {
            "split": tally(check_split, bits, *pair),
            "join of split": tally(check_round_trip, bits, join(*pair)),
            "join of any pair": tally(check_join, bits, join(*any_pair)),
        }
        for check, (counts, example) in jax.device_get(found).items():
            for name, (patterns, mismatches) in counts.items():
                totals[check][name]["patterns"] += int(patterns)
                totals[check][name]["mismatches"] += int(mismatches)
            if any(mismatches for _, mismatches in counts.values()):
                print(f"{check} is wrong for {example:08X}", flush=True)
    return totals


def first_patterns(count):
    for start in range(0, count, CHUNK):
        yield jnp.arange(min(CHUNK, count - start), dtype=jnp.uint32) + np.uint32(start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "all_bit_patterns.json")
    parser.add_argument("--count", type=int, default=ALL, help="only the first patterns")
    parser.add_argument("--interpret", action="store_true", help="interpret the kernel on a CPU")
    arguments = parser.parse_args()
    if not 0 < arguments.count <= ALL:
        parser.error(f"--count must be from 1 to {ALL}.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    results, holds, start = {"patterns": arguments.count}, True, time.perf_counter()
    for implementation, functions in IMPLEMENTATIONS.items():
        with interpret_mode() if arguments.interpret else contextlib.nullcontext():
            results[implementation] = sweep(*functions, first_patterns(arguments.count))
        for check, classes in results[implementation].items():
            patterns = sum(row["patterns"] for row in classes.values())
            mismatches = sum(row["mismatches"] for row in classes.values())
            holds &= (patterns, mismatches) == (arguments.count, 0)
            print(f"{implementation}, {check}: {patterns} patterns, {mismatches} mismatches")
    results |= {"holds": holds, "seconds": round(time.perf_counter() - start, 1)}
    if not arguments.interpret:
        results["peak_gib"] = round(peak_gib(), 2)
    write_results(arguments.out, results)
    raise SystemExit(0 if holds else "split or join is wrong, or a pattern was left out.")


if __name__ == "__main__":
    main()
