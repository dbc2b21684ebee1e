"""Checks that a run which resumes or branches is the stored one, and says what it changes."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.config.schedule import Stages
from jaxmp.config.schema import TrainConfig, flag, run_settings
from jaxmp.peft.attach import METHODS
from jaxmp.trainer import phases

# A resumed run must keep these settings, the model's size, and its recipe's dtypes.
_FIXED = (
    *("seed", "val_fraction", "init_from", "mask_rate", "mean_span"),
    *("peft", "pack", "task", "prompt_template", "optimizer.name", "branch_from"),
)
_NOT_COMPARED = (
    # These are compared by content, or as phases.
    *("data", "text_field", "input_field", "output_field", "tokenizer", "chat_template"),
    *("val_data", "label_field", "second_text_field"),
    *("data_weights", "global_batch", "ramp_batches", "ramp_steps"),
    # These apply to one launch.
    *("out", "profile", "tensorboard", "wandb", "memory_fraction", "new_phase", "time_limit"),
)
_SCALING = ("accumulate_dtype", "reduce_dtype", "optimizer.loss_scale")
_INTERCHANGEABLE = {"bf16-o2", "fp8"}  # These two recipes have the same state.
_WARMUP, _STABLE = "optimizer.warmup_steps", "optimizer.stable_steps"


def with_original_schedule(config: TrainConfig, stored: RunRecord | None) -> TrainConfig:
    """Keeps the defaults of the schedule from rewriting the steps that the `stored` run has taken.

    They are fractions of the run, so with more --steps it would warm up again. And a decay that
    follows a constant rate would start in mid-fall.
    """
    if stored is None:
        return config
    before, settings, step = Stages.of(stored.settings), run_settings(config), stored.last_step
    if settings[_WARMUP] is None:
        is_default = before.warmup == Stages.of(settings | {_STABLE: None}).warmup
        # While it is the default, the record may stay as it is.
        settings[_WARMUP] = stored.settings.get(_WARMUP) if is_default else before.warmup
    now = Stages.of(settings)
    if stored.step and config.optimizer.decay_steps and before.end != now.end <= step:
        raise ValueError(
            f"--optimizer.decay-steps {now.end} ends the decay before this branch starts, after "
            f"step {step}. It is the decay's last step, counted from the start of the first run."
        )
    if now.kind == "wsd" and settings[_STABLE] is None:
        if before._replace(stable=0) == now._replace(stable=0):
            settings[_STABLE] = stored.settings.get(_STABLE)
        elif now.stable < step < now.end and before.holds_the_peak_until(step):
            settings[_STABLE] = step
    kept = {"warmup_steps": settings[_WARMUP], "stable_steps": settings[_STABLE]}
    return dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, **kept))


def compare(stored: RunRecord, current: RunRecord, config: TrainConfig, step: int) -> list[str]:
    """Returns what `current`, made from `config`, changes after `step`. Raises if it may not."""
    if stored.family != current.family:
        theirs, ours = (record.model_config().display_name() for record in (stored, current))
        conflicts, changes = [f"it trains a {theirs}, not a {ours}"], list[str]()
    else:
        conflicts, changes = _compare_settings(stored, config)
    conflicts += _data_conflicts(stored, current)
    new = list(phases.differences(stored.phases[-1], current.phases[-1])) if not conflicts else []
    conflicts += [] if step else new  # A phase needs a checkpoint to start from.
    fix = "resume it, or use another --out." if stored.step is None else "branch from it."
    differs = "holds another run" if stored.step is None else "was trained otherwise"
    if conflicts:
        raise ValueError(
            f"{stored.folder} {differs}: {'; '.join(conflicts)}. Repeat its settings to {fix}"
        )
    if past := "; ".join(phases.contradictions(stored, config, step)):
        raise ValueError(
            f"{stored.folder} is at step {step}. {past}. Name only later steps, or the ramp that "
            "it had."
        )
    if new and not config.new_phase:
        raise ValueError(
            f"{stored.folder} {differs}: {'; '.join(new)}. To change that from step "
            f"{step + 1} on, add --new-phase. Otherwise repeat its settings to {fix}"
        )
    return changes + [f"a new phase starts, in which {change}" for change in new]


def _data_conflicts(stored: RunRecord, current: RunRecord) -> list[str]:
    before, now = stored.tokens_by, current.tokens_by
    if before and now and before["identity"] != now["identity"]:
        change = f"was {before['name']} and is now {now['name']}"
        if before["name"] == now["name"]:
            change = f"{now['name']} has changed since it was copied to {run_record.TOKENIZER}/"
        return [f"--tokenizer {change}"]
    given = {(x["tokens"], x["sha256"]) for x in current.corpora}
    missing = [x for x in stored.corpora if (x["tokens"], x["sha256"]) not in given]
    if not missing:
        return []
    was_blend, is_blend = (bool(x.settings.get("data_weights")) for x in (stored, current))
    if len(stored.corpora) == len(current.corpora) == 1:
        change = f"{_describe(missing[0])}, and now {_describe(current.corpora[0])}"
        return [f"--data gave another dataset ({change})"]
    if not is_blend and len(stored.until_its_checkpoint().corpora) > 1:
        return [f"it blends {len(stored.corpora)} corpora, and now has no --data-weights"]
    hint = "to draw no more from a corpus, keep it with a weight of 0"
    if missing[0] not in stored.until_its_checkpoint().corpora:
        hint = "no checkpoint has seen it, so --new-phase may drop it"
    elif not was_blend and len(stored.settings["data"]) > 1:
        hint = "without --data-weights those paths were one corpus, so put them in one folder"
    return [f"--data lacks the {_describe(missing[0])} ({hint})"]


def _describe(corpus: dict[str, Any]) -> str:
    return f"{corpus['tokens']:,} tokens of {corpus['name']} with SHA-256 {corpus['sha256'][:8]}"


def _compare_settings(record: RunRecord, config: TrainConfig) -> tuple[list[str], list[str]]:
    """Returns the changes that are not allowed, and those that are."""
    conflicts, changes, current = [], [], run_settings(config)
    # An older run lacks some settings, which then had their defaults.
    stored = run_settings(TrainConfig(model=type(config.model)())) | record.settings
    if config.optimizer.warmup_steps is not None:
        stored[_WARMUP] = Stages.of(stored).warmup
    if record.step is not None:  # A branch is compared with the run that it starts from.
        stored["branch_from"] = current["branch_from"]
    toggles_scale = _had_loss_scale(stored, config) != (config.loss_scale is not None)
    for name, now in current.items():
        before = stored[name]
        if name not in _NOT_COMPARED and str(before).lower() != str(now).lower():
            change = f"{flag(name)} was {before} and is now {now}"
            if toggles_scale and name in _SCALING:
                conflicts.append(f"{change}, which adds or removes the loss scale")
            elif _is_fixed(name, before, config):
                conflicts.append(change)
            else:
                changes.append(change)
    return conflicts, changes


def _had_loss_scale(stored: dict[str, Any], config: TrainConfig) -> bool:
    accumulate, reduce, scale = (stored[name] for name in _SCALING)
    optimizer = dataclasses.replace(config.optimizer, loss_scale=scale)
    before = dataclasses.replace(
        config, accumulate_dtype=accumulate, reduce_dtype=reduce, optimizer=optimizer
    )
    return before.loss_scale is not None


def _is_fixed(name: str, before: Any, config: TrainConfig) -> bool:
    if name == "precision":
        return {before.lower(), config.precision.lower()} != _INTERCHANGEABLE
    if name == "branch_from" and before and (now := config.branch_from):  # That run may move.
        has_moved = not Path(before).exists() or Path(before).resolve() == now.resolve()
        return not (has_moved and Path(before).name == now.name)
    section, _, field = name.partition(".")
    if section == "model" or section in METHODS:
        return field not in config.model.FREE
    # A frozen base may move, because the checkpoint identifies it by its weights.
    return name in _FIXED and not (name == "init_from" and config.peft)
