"""Measures a run's model during training, on --val-data or on a held-out part of each corpus."""

import hashlib
from collections.abc import Iterator, Sequence
from fractions import Fraction

from rich.console import Console

from jaxmp.data.batches import Batches
from jaxmp.data.blend import shares
from jaxmp.data.objectives import Objective
from jaxmp.data.order import at_most
from jaxmp.data.phases import Phase
from jaxmp.metrics.jsonl import CORPUS_LOSS
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.registry import validation_task
from jaxmp.tasks.task import Task


class Validation:
    """Holds the samples that every evaluation takes. `fingerprint` changes if those do.

    `tasks`, `objectives` and the last of `phases` have an entry for each corpus. A corpus keeps
    the samples of the phase that brought it, so that its losses can be compared across phases.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        objectives: Sequence[Objective],
        phases: Sequence[Phase],
        console: Console | None,
    ) -> None:
        config, self._trained = tasks[0].config, tasks
        self._held_out: list[tuple[Objective, list[int]]] = []
        fraction, most = config.val_fraction, config.eval_batches
        if fraction and (len(tasks) > 1 or not config.val_data):
            for number, objective in enumerate(objectives):
                first = next(phase for phase in phases if number < len(phase.data_weights))
                size, corpora = first.global_batch, len(first.data_weights)
                batches = Batches(objective, size=size, val_fraction=fraction, seed=config.seed)
                samples = batches.held_out(most and max(most // corpora, 1))
                self._held_out.append((objective, samples))
        self._task = validation_task(tasks[0], console) if config.val_data else None
        facts: tuple[object, ...]
        if self._task:
            available = self._task.test_samples.split(0).kept
            self._samples = at_most(available, most and most * phases[0].global_batch)
            facts = self._task.corpus.fingerprint(), True, len(self._samples)
        else:
            digests = "".join(task.corpus.fingerprint() for task in tasks)
            facts = digests, False, *(len(samples) for _, samples in self._held_out)
            facts += tuple(map(str, shares(phases[-1].data_weights))) if len(tasks) > 1 else ()
        self.fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()

    def report(self) -> Iterator[str]:
        """Yields the lines on --val-data that a run prints at its start."""
        if self._task is None:
            return
        corpus, trained = self._task.corpus, [task.corpus for task in self._trained]
        yield f"Validation: {corpus}; {self._task.test_samples.description}"
        yield from (x for x in corpus.remarks if x not in trained[0].remarks)
        if corpus.fingerprint() in (x.fingerprint() for x in trained):
            yield "Note: --val-data has the same records as --data, so it cannot show overfitting."
        if (fraction := self._task.config.val_fraction) and not self._held_out:
            yield f"Note: --val-fraction {fraction:g} of --data is held out, and not used."
        elif len(trained) > 1 and not fraction:
            yield "Note: give a --val-fraction too, for a validation loss of each corpus."

    def run(
        self, evaluator: Evaluator, names: Sequence[str], weights: Sequence[Fraction]
    ) -> dict[str, float]:
        """Returns what validation adds to a step's metrics, given each corpus's name and share."""
        pairs = zip(self._trained, self._held_out, strict=False)
        each = [task.metrics(evaluator, *held_out) for task, held_out in pairs]
        if self._task:
            found = self._task.test_metrics(evaluator, self._samples)
        elif len(each) == 1:
            [found] = each
        else:
            terms = zip(weights, each, strict=True)
            found = {"loss": sum(float(share) * x["loss"] for share, x in terms)}
        row = {f"val_{name}": x for name, x in found.items() if isinstance(x, float)}
        if len(each) > 1:
            row |= {CORPUS_LOSS + name: x["loss"] for name, x in zip(names, each, strict=True)}
        return row
