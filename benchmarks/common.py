"""Timing, and the JSON that every benchmark writes."""

import collections
import contextlib
import importlib.metadata
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from jax.experimental import topologies

import jaxmp
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_step
from jaxmp.data.batches import Batches
from jaxmp.data.corpus import open_corpus
from jaxmp.data.objectives import NextToken
from jaxmp.data.sources import find_sources
from jaxmp.data.tokenizer import ByteTokenizer
from jaxmp.engine.state import shardings
from jaxmp.plan.abstract_run import batch_types
from jaxmp.trainer.loop import Trainer
from turns import start_timing, wait_for_turn

RESULTS = Path(__file__).parent / "results"


def wall_ms(step, state, calls=10, rounds=5):
    """The median time of `state = step(state)`, and the last state."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(calls):
            state = step(state)
        jax.block_until_ready(state)
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:]), state


def device_ms(step, state, calls=10):
    """Returns the summed time of a call's kernels, and the last state."""
    kernels, state = kernel_ms(step, state, calls)
    return kernels.total(), state


def kernel_ms(step, state, calls=10):
    """Returns each kernel's time in a call, from the profiler, and the last state."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    kernels = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(calls):
                state = step(state)
            jax.block_until_ready(state)
        [trace] = Path(folder).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes:
            for line in plane.lines if "/device:GPU" in plane.name else ():
                for event in line.events if "Stream" in line.name else ():
                    kernels[event.name] += event.duration_ns / calls / 1e6
    if not kernels:
        raise SystemExit("The profiler saw no GPU kernel. This benchmark needs an NVIDIA GPU.")
    return kernels, state


def library_batches(config):
    """The bytes of Python's standard library, as `jaxmp train` with `config` would draw them."""
    corpus = open_corpus(find_sources([]), ByteTokenizer())
    return Batches(
        NextToken(corpus, config.model.sequence_length),
        size=config.global_batch,
        val_fraction=config.val_fraction,
        seed=config.seed,
    )


def compile_ahead(step, mesh, batch):
    """Compiles the step and the optimizer's `init` now, so that they take no time from a turn."""
    plan = step._plan
    init = jax.jit(plan.init, donate_argnums=0, out_shardings=shardings(plan.abstract))
    with jax.set_mesh(mesh):  # A later call only finds what was compiled under its own mesh.
        step.lower(step.abstract_state(), batch).compile()
        plan.init = init.lower(plan.abstract.params).compile()


class _TrainerInTurn(Trainer):
    """Compiles its step, and then waits for its turn on the GPU."""

    def _resume_and_train(self):
        batch = self._on_devices(self._setup.batches().training(0), self._config.global_batch)
        compile_ahead(self._step, self._setup.mesh, batch)
        self.when_compiled()
        return super()._resume_and_train()

    def when_compiled(self):
        wait_for_turn(timed=False)

    def _train(self, *arguments):
        # The first step may take all free memory, which a process that compiles would then lack.
        start_timing()
        return super()._train(*arguments)


def train(flags, *, in_turn=False):
    """Runs `jaxmp train` in a folder that does not stay. Returns its metrics, Trainer and state."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = (_TrainerInTurn if in_turn else Trainer)(parse_train([*flags, "--out", folder]))
        state = trainer.run()
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return list(map(json.loads, lines)), trainer, state


class _EnoughError(Exception):
    pass


class TimedTrainer(_TrainerInTurn):
    """Stops short of the last checkpoint."""

    def abstract_state(self):
        return self._step.abstract_state()

    def rows(self):
        self._rows = []
        with contextlib.suppress(_EnoughError):
            self.run()
        return self._rows

    def _log(self, row):
        super()._log(row)
        self._rows.append(row)
        if row["step"] == self._config.steps:
            raise _EnoughError


def compile_for_h100s(config):
    """The compiled step of `config` and its mesh, of H100s that need not be there."""
    sizes = config.mesh.data, config.mesh.tensor, config.mesh.pipeline
    count = math.prod(sizes)
    hosts = topologies.get_topology_desc(platform="cuda", topology=f"{math.ceil(count / 8)}x1x8")
    mesh = jaxmp.make_mesh(*sizes, devices=hosts.devices[:count])
    step = make_step(config, mesh)
    return step.lower(step.abstract_state(), batch_types(config)).compile(), mesh


def device_bytes(compiled):
    """What XLA's buffer assignment gives one device: arguments, temporaries and new results."""
    found = compiled.memory_analysis()
    results = found.output_size_in_bytes - found.alias_size_in_bytes
    return found.argument_size_in_bytes + found.temp_size_in_bytes + results


def peak_gib():
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**30


def in_own_process(script, *arguments):
    """The JSON on the last line that `script` prints."""
    command = [sys.executable, str(script), *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def stored_rows(path, names):
    """Returns the results with these `names` that an earlier run has left in a file."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {name: row for name, row in stored.items() if name in names}


def write_results(path, results):
    versions = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    device = results.get("device") or jax.devices()[0].device_kind
    record = {"device": device, "versions": versions, **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
