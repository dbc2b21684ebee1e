"""Lists the settings that save device memory, and searches for those that make a run fit."""

import bisect
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxmp.config.schema import TrainConfig, flag
from jaxmp.engine.state import bytes_per_device
from jaxmp.plan import abstract_run
from jaxmp.plan.estimate import memory_of
from jaxmp.utils.nearest import all_divisors

_CHECKPOINTING = "model.checkpointing"


class Saving(NamedTuple):
    """Saves memory in one way. `changes` has the new values by their settings' dotted names."""

    changes: dict[str, Any]
    effect: str

    @property
    def flags(self) -> str:
        return " ".join(flag(n) if x is True else f"{flag(n)} {x}" for n, x in self.changes.items())


class Remedy(NamedTuple):
    """These savings together make a run fit. A device then needs `total` bytes."""

    savings: list[Saving]
    total: int


def smaller_micro_batches(config: TrainConfig, data: int) -> list[Saving]:
    """Returns each smaller micro-batch that divides a device's share, from the smallest up."""
    share = config.global_batch // data
    now = share // config.microbatches(data)
    effect = f"a device takes {now} sequences at once now"
    return [Saving({"micro_batch": n}, effect) for n in all_divisors(share) if n < now]


def other_savings(config: TrainConfig, data: int) -> list[Saving]:
    """Returns the other savings that the run may use and does not yet, the cheapest first."""
    valid = []
    for saving in _unused_savings(config, data):
        with contextlib.suppress(ValueError):
            _changed(config, [saving]).check()
            valid.append(saving)
    return valid


class Search:
    """Plans a run with savings, to find those that fit. `config` must give the data size."""

    def __init__(self, config: TrainConfig) -> None:
        assert config.mesh.data is not None
        self._config = config
        self._batches = smaller_micro_batches(config, config.mesh.data)
        self._others = other_savings(config, config.mesh.data)
        self._bytes: dict[TrainConfig, int] = {}

    def remedies(self, limit: float) -> list[Remedy]:
        """Returns each saving that fits in `limit` bytes alone, or else the cheapest combination.

        The list is empty if even all of them together do not fit.
        """
        # Microbatches need gradient accumulators, so the smallest is not always the best.
        everything = [[*self._batches[:1], *self._others], self._others]
        if not any(self._if_fits(savings, limit) for savings in everything):
            return []
        alone = [self._with_micro_batch([], limit)]
        alone += [self._if_fits([saving], limit) for saving in self._others]
        if any(alone):
            return [self._recomputing_least(remedy, limit) for remedy in alone if remedy]
        prefixes = (self._others[: count + 1] for count in range(len(self._others)))
        together = (self._if_fits(x, limit) or self._with_micro_batch(x, limit) for x in prefixes)
        remedy = next(remedy for remedy in together if remedy)
        # The saving that made it fit may have made cheaper ones unnecessary.
        for saving in remedy.savings[-2::-1]:
            remedy = self._if_fits([x for x in remedy.savings if x != saving], limit) or remedy
        return [self._recomputing_least(remedy, limit)]

    def _recomputing_least(self, remedy: Remedy, limit: float) -> Remedy:
        """Returns `remedy` with checkpointing, if it has that, in the fewest blocks that fit."""
        blocks, savings = self._config.model.blocks, remedy.savings
        full = next((x for x in savings if _CHECKPOINTING in x.changes), None)
        if full is None:
            return remedy

        def with_blocks(count: int) -> Remedy | None:
            changes = {_CHECKPOINTING: "full", "model.checkpointed_layers": count}
            some = Saving(changes, f"recomputes {count} of {blocks} blocks")
            return self._if_fits([some if x == full else x for x in savings], limit)

        count = bisect.bisect_left(range(blocks), True, 1, key=lambda n: bool(with_blocks(n)))
        return (count < blocks and with_blocks(count)) or remedy

    def _with_micro_batch(self, others: list[Saving], limit: float) -> Remedy | None:
        """Returns `others` with the largest smaller micro-batch that fits, or None."""

        def is_too_large(batch: Saving) -> bool:
            return self._if_fits([batch, *others], limit) is None

        if not self._batches or is_too_large(self._batches[0]):
            return None
        count = bisect.bisect_left(self._batches, True, lo=1, key=is_too_large)
        return self._if_fits([self._batches[count - 1], *others], limit)

    def _if_fits(self, savings: list[Saving], limit: float) -> Remedy | None:
        config = _changed(self._config, savings)
        if config not in self._bytes:
            step = abstract_run.abstract_step(config)
            if bytes_per_device(step.abstract_state()) > limit:  # This saves the slow trace.
                return None
            self._bytes[config] = memory_of(config, step).total
        total = self._bytes[config]
        return Remedy(_without_overridden(savings), total) if total <= limit else None


def _unused_savings(config: TrainConfig, data: int) -> Iterator[Saving]:
    optimizer, mesh = config.optimizer, config.mesh
    if not optimizer.zero and data > 1:
        yield Saving({"optimizer.zero": True}, "shards the optimizer's state")
    if mesh.tensor > 1 and not mesh.sequence_parallel:
        yield Saving({"mesh.sequence_parallel": True}, "shards more of the activations")
    needs_zero = {} if optimizer.zero else {"optimizer.zero": True}
    for stage, effect in ((2, "shards the gradients"), (3, "shards the gradients and the weights")):
        if data > 1 and stage > config.zero_stage:
            yield Saving(needs_zero | {"zero_stage": stage}, effect)
    if config.model.checkpointed_layers is not None:
        changes: dict[str, Any] = {_CHECKPOINTING: "full", "model.checkpointed_layers": None}
        yield Saving(changes, "recomputes every block's activations")
    elif config.model.checkpointing != "full":
        yield Saving({_CHECKPOINTING: "full"}, "recomputes activations")
    if config.policy.param_dtype == "float32":
        yield Saving({"precision": "bf16-O2"}, "halves the weights, in a new run")
    if (optimizer.mu_dtype, optimizer.nu_dtype) != ("int8", "int8") and not config.peft:
        changes = {"optimizer.mu_dtype": "int8", "optimizer.nu_dtype": "int8"}
        yield Saving(changes, "rounds Adam's moments")
    # An accumulator that was given its own dtype would keep it, and fp16 would round twice.
    sums_as_computed = config.grad_dtype == "fp32" and config.accumulate_dtype is None
    if sums_as_computed and config.policy.compute_dtype != "float16" and not config.peft:
        yield Saving({"grad_dtype": "bf16"}, "rounds the gradients and their sum")
    if config.init_from and not config.peft:
        yield Saving({"peft": "lora"}, "trains few weights, in a new run")


def _without_overridden(savings: list[Saving]) -> list[Saving]:
    """Drops a saving whose settings a later one sets too, as a higher ZeRO stage does."""
    return [
        saving
        for number, saving in enumerate(savings, 1)
        if not any(saving.changes.keys() <= later.changes.keys() for later in savings[number:])
    ]


def _changed(config: TrainConfig, savings: Iterable[Saving]) -> TrainConfig:
    for saving in savings:
        for name, value in saving.changes.items():
            section, _, field = name.partition(".")
            if field:
                value = dataclasses.replace(getattr(config, section), **{field: value})
            config = dataclasses.replace(config, **{section: value})
    return config
