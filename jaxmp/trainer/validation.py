"""Measures a run's model during training, on --val-data or on a held-out part of --data."""

import hashlib
from collections.abc import Iterator

from rich.console import Console

from jaxmp.data.batches import Batches
from jaxmp.data.objectives import Objective
from jaxmp.data.order import at_most
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.registry import validation_task
from jaxmp.tasks.task import Task


class Validation:
    """Holds the samples that every evaluation takes. `fingerprint` changes if those do."""

    def __init__(self, task: Task, objective: Objective, console: Console | None) -> None:
        config, self._trained = task.config, task
        self._task = validation_task(task, console) if config.val_data else task
        if config.val_data:
            available = self._task.test_samples.split(0).kept
            most = config.eval_batches and config.eval_batches * config.global_batch
            self._samples = at_most(available, most)
            self._measure = self._task.test_metrics
        else:
            size, fraction = config.global_batch, config.val_fraction
            batches = Batches(objective, size=size, val_fraction=fraction, seed=config.seed)
            self._samples = batches.held_out(config.eval_batches)
            self._measure = lambda evaluator, samples: task.metrics(evaluator, objective, samples)
        facts = self._task.corpus.fingerprint(), bool(config.val_data), len(self._samples)
        self.fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()

    def report(self) -> Iterator[str]:
        """Yields the lines on --val-data that a run prints at its start."""
        if self._task is self._trained:
            return
        corpus, objective = self._task.corpus, self._task.test_samples
        yield f"Validation: {corpus}; {objective.description}"
        yield from (x for x in corpus.remarks if x not in self._trained.corpus.remarks)
        if corpus.fingerprint() == self._trained.corpus.fingerprint():
            yield "Note: --val-data has the same records as --data, so it cannot show overfitting."
        if fraction := self._task.config.val_fraction:
            yield f"Note: --val-fraction {fraction:g} of --data is held out, and not used."

    def run(self, evaluator: Evaluator) -> dict[str, float]:
        """Returns what validation adds to a step's row of `metrics.jsonl`."""
        found = self._measure(evaluator, self._samples)
        return {f"val_{name}": x for name, x in found.items() if isinstance(x, float)}
