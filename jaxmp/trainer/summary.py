"""Writes the lines that a run prints before its first step and after its last."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from jaxmp.checkpoint import run_record
from jaxmp.config.schedule import Stages, make_schedule
from jaxmp.config.schema import run_settings
from jaxmp.data.blend import shares
from jaxmp.engine.state import State
from jaxmp.mesh import DATA, PIPELINE, TENSOR
from jaxmp.metrics import jsonl
from jaxmp.optim.state import stats
from jaxmp.trainer import best_step, fp8_report, kernel_report
from jaxmp.trainer.startup import RunSetup
from jaxmp_kernels.choices import Choices

_NOTABLE_JUMP = 0.1


def before_training(setup: RunSetup, kernels: Choices | None) -> Iterator[str]:
    config, mesh, task, model = setup.config, setup.mesh, setup.task, setup.abstract_model
    sizes, count = mesh.shape, sum(x.size for x in jax.tree.leaves(model))
    yield (
        f"{type(model).__name__} of {count:,} parameters in {config.precision}, with "
        f"{kernel_report.libraries(kernels)}"
    )
    lengths = " + ".join(map(str, config.model.lengths))
    lengths = f"up to {lengths}" if config.task == "classify" else lengths
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    yield (
        f"{mesh.size} x {mesh.devices.flat[0].device_kind}{processes} (data {sizes[DATA]}, "
        f"tensor {sizes[TENSOR]}, pipeline {sizes[PIPELINE]}); a step takes "
        f"{config.global_batch} sequences of {lengths} in "
        f"{config.microbatches(sizes[DATA])} microbatch(es) per device"
    )
    yield from kernel_report.lines(kernels)
    yield from fp8_report.lines(model, mesh)
    if config.zero_stage > 1 and sizes[DATA] == 1:
        yield f"Note: --zero-stage {config.zero_stage} shards nothing on one data rank."
    elif config.zero_stage > 1:
        weights = ", gradients and weights" if config.zero_stage == 3 else " and gradients"
        yield f"ZeRO-{config.zero_stage}: the data ranks shard the optimizer state{weights}"
    if sizes[PIPELINE] > 1:
        yield f"Layers in each stage: {' '.join(str(len(x)) for x in config.stages())}"
    if setup.pretrained:
        yield f"{'Frozen base' if config.peft else 'Pretrained weights'}: {setup.pretrained.name}"
    context, length = getattr(config.model, "max_positions", None), config.model.lengths[0]
    if config.init_from and context and length > context:
        yield (
            f"Note: --model.sequence-length {length} exceeds the {context} positions that the "
            "model was made for. Lower it, unless the model is to learn a longer context."
        )
    if config.peft:
        trained = sum(x.size for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
        yield f"Training {config.peft}: {trained:,} parameters, {trained / count:.2%} of all"
    if config.peft and config.init_from and run_record.find(config.init_from):
        yield "Note: the base is a run. If that trains further, this adapter will not load."
    if virtual := config.model.lengths[0] - config.text_lengths[0]:
        yield f"{virtual} virtual tokens leave {config.text_lengths[0]} positions for text"
    yield from (f"Corpus: {x.corpus}" for x in setup.tasks)
    yield from dict.fromkeys(remark for x in setup.tasks for remark in x.corpus.remarks)
    yield f"Tokenizer: {task.tokenizer.name if task.tokenizer else 'not named'}"
    yield from dict.fromkeys(f"Objective: {x.description}" for x in setup.objectives)
    yield from task.first_report()
    if setup.validation:
        yield from setup.validation.report()
    optimizer, stages = config.optimizer, Stages.of(run_settings(config))
    yield f"Optimizer: {optimizer.name} at a rate of {optimizer.learning_rate:g}; {stages}"
    yield from _batches_and_epochs(setup)


def _batches_and_epochs(setup: RunSetup) -> Iterator[str]:
    steps, phases = setup.config.steps, setup.phases()
    if len(phases.stretches) > 1:
        sizes = (f"{x.batch:,} from step {x.steps + 1:,}" for x in phases.stretches)
        yield f"Global batch: {', '.join(sizes)}"
    if (last := phases.stretches[-1]).steps >= steps > 0 and setup.config.ramp_batches:
        yield f"Note: the run ends before its batch has grown to {last.batch:,}."
    epochs = []
    for taken, epoch in zip(phases.taken(steps), setup.epochs, strict=True):
        shown = f"{taken / epoch:,.1f}" if taken >= epoch else f"{taken / epoch:.2g}"
        epochs.append(f"{shown} epoch(s) of {epoch:,} sequence(s)")
    if len(epochs) == 1:
        yield f"{steps:,} step(s) make {epochs[0]}"
        return
    first = setup.folder.record.phases[-1].step
    since = f" from step {first + 1:,}" if first else ""
    yield f"{steps:,} step(s) take {phases.samples(steps):,} sequence(s), at these weights{since}:"
    for share, text, task in zip(shares(setup.weights), epochs, setup.tasks, strict=True):
        yield f"  {float(share):7.2%} {task.corpus.name}: {text}"


def on_going_on(setup: RunSetup, state: State) -> Iterator[str]:
    """Yields notes on what a run that has been restored may not be meant to do next."""
    step, updates = int(state.step), int(stats(state.optimizer).count)
    if (first := setup.folder.record.phases[-1].step) > step:
        yield (
            f"Note: steps {step + 1:,} to {first:,} repeat an earlier phase, as it is recorded. "
            "To take the present weights and batch sooner, use --branch-from and a new --out."
        )
    taken = (x for x in reversed(jsonl.read(setup.folder.metrics)) if not x.get("skipped"))
    if updates and isinstance(before := next(taken, {}).get("learning_rate"), float):
        same_step, following = np.asarray(make_schedule(setup.config)(np.arange(2) + updates - 1))
        if not math.isclose(before, same_step, rel_tol=_NOTABLE_JUMP):
            yield (
                f"Note: the learning rate jumps from {before:.3g} to {following:.3g} at step "
                f"{step + 1:,}, since a schedule counts from the run's first step. After a "
                "constant rate, --optimizer.schedule wsd decays without a jump."
            )


def after_training(setup: RunSetup, state: State) -> Iterator[str]:
    if skipped := int(stats(state.optimizer).skipped):
        yield f"Skipped {skipped} of {int(state.step)} steps as not finite."
    yield f"Metrics and checkpoints are in {setup.folder.path}"
    if setup.config.keep_best and (best := best_step.best_row(setup.folder.path)):
        accuracy = f", accuracy {best['val_accuracy']:.1%}" if "val_accuracy" in best else ""
        yield (
            f"The best checkpoint is that of step {best['step']}: validation loss "
            f"{best['val_loss']:.3f}{accuracy}. Use it with --checkpoint best."
        )
    if report := setup.task.final_report(setup.evaluator(state), setup.mesh.shape[DATA]):
        yield report
