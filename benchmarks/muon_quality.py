"""Muon's validation loss against AdamW's at equal tokens, each at its best learning rate.

python benchmarks/muon_quality.py [--dictionary FILE] [--tokens PREFIX] [--seeds N] [--out FILE]

The model and the text are those of quality.py. With the first seed, rates a factor of 2 apart are
tried until the best has a worse one on each side. The other seeds run at that rate. Runs that FILE
holds are kept.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os

from common import RESULTS, write_results
from quality import FLAGS, paired, parse_and_prepare, train

FIRST_RATES = {"adamw": (2.5e-4, 5e-4, 1e-3, 2e-3), "muon": (5e-4, 1e-3, 2e-3, 4e-3)}


def best_rate(runs):
    return min(runs, key=lambda rate: runs[rate]["0"]["val_loss"])


def missing(name, runs, seeds):
    """Returns the seeds that are to run next, by rate."""
    if rates := [str(rate) for rate in FIRST_RATES[name] if str(rate) not in runs]:
        return dict.fromkeys(rates, (0,))
    best = best_rate(runs)
    if rates := [str(x) for x in (float(best) / 2, float(best) * 2) if str(x) not in runs]:
        return dict.fromkeys(rates, (0,))
    left = [seed for seed in range(seeds) if str(seed) not in runs[best]]
    return {best: left} if left else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    arguments, tokens = parse_and_prepare(parser, RESULTS / "muon_quality.json")
    stored = json.loads(arguments.out.read_text())["runs"] if arguments.out.exists() else {}
    runs = {name: stored.get(name, {}) for name in FIRST_RATES}
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    results = {"flags": FLAGS, "runs": runs}
    while work := [(x, *job) for x in runs for job in missing(x, runs[x], arguments.seeds).items()]:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(len(work), context) as pool:
            jobs = {}
            for name, rate, seeds in work:
                flags = f"--optimizer.name {name} --optimizer.learning-rate {rate} --data {tokens}"
                jobs[name, rate] = pool.submit(train, f"{name} {rate}", f"{FLAGS} {flags}", seeds)
        for (name, rate), job in jobs.items():
            runs[name][rate] = runs[name].get(rate, {}) | job.result()
        write_results(arguments.out, results)
    best = {name: best_rate(by_rate) for name, by_rate in runs.items()}
    difference = paired(runs["muon"][best["muon"]], runs["adamw"][best["adamw"]])
    print(best, difference)
    write_results(arguments.out, results | {"best_rates": best, "difference": difference})


if __name__ == "__main__":
    main()
