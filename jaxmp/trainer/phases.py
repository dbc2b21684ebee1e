"""Matches a run's corpora, weights and batch with its record, and plans any new phase."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.config.schema import TrainConfig
from jaxmp.data.blend import shares
from jaxmp.data.phases import Phase, Phases
from jaxmp.tasks.task import Task


def in_recorded_order(
    tasks: Sequence[Task], stored: RunRecord | None
) -> tuple[list[Task], list[float]]:
    """Returns the tasks and their weights, with the corpora that the run knows first.

    A corpus is known by its tokens, so it may have moved, or changed its place in --data.
    """
    known = [corpus["sha256"] for corpus in stored.corpora] if stored else []

    def place(pair: tuple[Task, float]) -> int:
        return [*known, digest := pair[0].corpus.fingerprint()].index(digest)

    pairs = sorted(zip(tasks, tasks[0].config.data_weights or [1], strict=True), key=place)
    return [task for task, _ in pairs], [weight for _, weight in pairs]


def going_on(
    stored: RunRecord | None, config: TrainConfig, weights: Sequence[float], step: int
) -> list[Phase]:
    """Returns the phases of a run that goes on after `step` with these settings."""
    wanted = Phase(step, config.global_batch, config.ramp_batches, config.ramp_steps, weights)
    if stored is None:
        return [dataclasses.replace(wanted, step=0)]
    # If it has to go back past the start of its last phase, it repeats the steps as they were.
    if not any(differences(stored.phases[-1], wanted)):
        return list(stored.phases)
    return [*(phase for phase in stored.phases if phase.step < step), wanted]


def differences(last: Phase, wanted: Phase) -> Iterator[str]:
    """Yields each setting in which `wanted` departs from the `last` phase, from its step on."""
    step = max(last.step, wanted.step)
    if last.global_batch != wanted.global_batch:
        yield f"--global-batch was {last.global_batch} and is now {wanted.global_batch}"
    elif last.batches_from(step) != wanted.batches_from(step):
        yield f"--ramp-batches was {_ramp(last)} and is now {_ramp(wanted)}"
    before, now = last.data_weights, wanted.data_weights
    if len(now) > len(before):
        yield f"--data has {len(now) - len(before)} more corpus(es)"
    elif shares(before) != shares(now):
        yield f"--data-weights was {_listed(before)} and is now {_listed(now)}"


def contradictions(stored: RunRecord, config: TrainConfig, step: int) -> Iterator[str]:
    """Yields what the ramp says of the first `step` steps that is not what the run did."""
    ramp = [*zip(config.ramp_batches, config.ramp_steps, strict=True)]
    known = {x for p in stored.phases for x in zip(p.ramp_batches, p.ramp_steps, strict=True)}
    for size, last in ramp:
        taken = Phases(stored.phases).batch(last - 1)
        if last <= step and (size, last) not in known and taken != size:
            yield (
                f"--ramp-batches and --ramp-steps give step {last} a batch of {size}, but it has "
                f"been taken with {taken}"
            )


def _ramp(phase: Phase) -> str:
    pairs = zip(phase.ramp_batches, phase.ramp_steps, strict=True)
    return ", ".join(f"{size} until step {last}" for size, last in pairs) or "not set"


def _listed(weights: Sequence[float]) -> str:
    return " ".join(f"{x:.12g}" for x in weights)
