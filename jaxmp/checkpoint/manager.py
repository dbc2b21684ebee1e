"""Saves training states with Orbax, in a form that any mesh can restore.

A checkpoint has the names and shapes that the state would have on one device. It is a flat
dictionary of global arrays, such as `optimizer.mu.blocks.3.mlp.up.weight`. Tensor parallelism and
ZeRO only shard those arrays, so each device writes and reads its own slices. A pipeline also stacks
the blocks of its stages, so its state is unstacked before a save and stacked after a restore.

One shape does depend on the mesh: an embedding is padded to a multiple of the tensor size. The
checkpoint notes how many rows are real, and a restore adds or drops the padding.
"""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmp.checkpoint import integrity, orbax_layout, shared_folder, step_folder
from jaxmp.checkpoint.async_save import Saver
from jaxmp.checkpoint.convert_optimizer import Conversion
from jaxmp.checkpoint.orbax_io import describe, read, stored_arrays
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.checkpoint.step_folder import array_name, wrong_base_error
from jaxmp.engine.init import ModelSource
from jaxmp.engine.pipeline.stacks import assemble
from jaxmp.engine.state import State, with_frozen
from jaxmp.engine.step import TrainStep
from jaxmp.models.pretrained import Pretrained
from jaxmp.parallel import multihost
from jaxmp.utils import hub, paths, trees
from jaxmp.utils.trees import PyTree
from jaxmp_kernels.scaled import is_scaled, scales_shape

_FIX = "Resume with the settings that it was saved with."
_HALF_DTYPES = (jnp.bfloat16, jnp.float16)


class Checkpoints:
    """Saves the states of `train_step` in `folder`, and restores those that any mesh saved.

    It is a context manager. Leaving it waits for the last save, and raises if that failed. In a job
    of several processes, all use it together and all must see the same `folder`. For a model with
    adapters, it saves the adapters and their optimizer state but not the frozen base.

    A save is committed only after it has been written and opened again. Then all but the newest
    `keep` checkpoints are deleted; None keeps all. A save fails after `timeout` seconds, if given.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        train_step: TrainStep,
        *,
        keep: int | None = 2,
        timeout: int | None = None,
    ) -> None:
        # The first release took a leading ~ for a folder's name, and that folder is still found.
        is_literal = os.fspath(folder).startswith("~") and os.path.isdir(folder)
        self._folder = Path(folder) if is_literal else paths.local_path(Path(folder))
        self._train_step, self._saver = train_step, Saver(self._folder, keep, timeout)
        orbax_layout.check_path(self._folder)
        _named(train_step.unstack(train_step.abstract_state()))  # It refuses names that collide.
        self._unpadded_rows = {array_name(path): n for path, n in train_step.unpadded_rows.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._saver.wait()

    def latest_step(self) -> int | None:
        """Returns the step of the newest checkpoint, even one still being written, or None."""
        if self._saver.step is not None:
            return self._saver.step
        return step_folder.newest_step(self._folder)

    def raise_if_failed(self) -> None:
        """Raises the error of a save that has failed in the background. It does not wait."""
        self._saver.raise_if_failed()

    def save(self, state: State, *, also_keep: Collection[int] = ()) -> None:
        """Returns once `state` is copied to the host. Raises if the previous save failed.

        This save does not delete the checkpoints of the steps `also_keep`, such as the best so far.
        """
        self._saver.wait()
        step, latest = int(state.step), self.latest_step()
        if latest is not None and step <= latest:
            raise ValueError(
                f"{self._folder} already holds step {latest}, so step {step} would not be the "
                "newest. Restore that one, or save to another folder."
            )
        frozen = self._train_step.frozen_plan
        arrays = self._arrays_to_store(
            self._train_step.unstack(with_frozen(state, frozen.refreshed(state)))
        )
        notes = {"format_version": step_folder.FULL_FORMAT, "table_rows": self._unpadded_rows}
        if base := frozen.identity(state.frozen):
            notes["format_version"] = step_folder.ADAPTER_FORMAT
            notes |= {"base": base, "methods": frozen.methods}
        if any(map(is_scaled, jax.tree.leaves(state.optimizer, is_scaled))):
            notes["format_version"] = step_folder.SCALED_FORMAT
        self._saver.start(step, arrays, state.step.sharding.mesh, notes, tuple(also_keep))  # type: ignore[attr-defined]

    def restore(
        self,
        step: int | None = None,
        *,
        base: ModelSource | Pretrained | hub.Name | None = None,
        on_conversion: Callable[[str], object] | None = None,
        on_damage: Callable[[str], object] | None = None,
    ) -> State:
        """Loads a checkpoint, by default the newest. Each device reads only its own shards.

        Frozen weights come from `base`, which is what `TrainStep.init` was given, or its name or
        folder. A base other than the one that the adapters were trained on is refused.

        Other moment dtypes or another master mode are refused, unless `on_conversion` is given.
        They are then converted, and it is called with a sentence on each change (pass `print`).

        A damaged checkpoint is refused. With `on_damage` and no `step`, the newest intact one is
        loaded instead. Each damaged one is renamed `damaged-STEP` and reported to `on_damage`.
        """
        self._saver.wait()
        saved = shared_folder.common_view(self._folder, step_folder.saved_steps)
        steps = [x for x in saved if step is None or x == step]
        if not steps:
            which = "" if step is None else f" of step {step}"
            raise FileNotFoundError(f"{self._folder} holds no checkpoint{which}.")
        where, damaged = step_folder.newest_intact(
            self._folder, steps if on_damage else steps[:1], _find_damage_together
        )
        state = self._load(where, base, on_conversion)
        if on_damage is not None:
            for checkpoint, report in damaged.items():
                name = step_folder.set_aside(checkpoint).name if multihost.is_primary() else None
                name = multihost.first_report(name)
                on_damage(f"{report} It is kept as {name}, and step {where.name} is used.")
        return state

    def _load(
        self,
        where: Path,
        base: ModelSource | Pretrained | hub.Name | None,
        on_conversion: Callable[[str], object] | None,
    ) -> State:
        notes, stored = step_folder.read_notes(where), stored_arrays(where)
        abstract = self._train_step.abstract_state()
        unstacked = self._train_step.unstack(abstract)
        conversion = Conversion(stored, unstacked)
        self._check_notes(where, notes)
        expected = conversion.as_stored(self._arrays_to_store(unstacked))
        self._check_arrays(where, stored, expected, _named(unstacked.params))
        if (changes := conversion.describe()) and on_conversion is None:
            raise ValueError(
                f"To restore {where}, this run would convert {'; and '.join(changes)}. Allow that "
                "with restore(on_conversion=print), or use the settings that it was saved with."
            )
        base = open_pretrained(base) if isinstance(base, str | os.PathLike) else base
        has_base = bool(self._train_step.frozen_plan.base_paths)
        frozen = self._train_step.load_frozen(base) if has_base else abstract.frozen
        if self._train_step.frozen_plan.identity(frozen) != notes.get("base"):
            if isinstance(base, Pretrained):
                raise wrong_base_error(where, base.name, "Give the one that it began with.")
            raise wrong_base_error(where, "this model's", "Pass that one to restore, as base.")
        target = self._train_step.unstack(with_frozen(abstract, frozen))
        wanted = conversion.as_stored(self._arrays_to_store(target))
        local = {name: x for name, x in wanted.items() if x.sharding.addressable_devices}
        loaded = read(where, local)
        # The rest belong to other processes' pipeline stages, and have no shards here.
        loaded |= {name: assemble([], x) for name, x in wanted.items() if name not in local}
        conversion.apply(loaded)
        if on_conversion is not None:
            for change in changes:
                on_conversion(f"Converted {change}.")
        leaves = {
            path: loaded.get(array_name(path), x) if x.size else assemble([], x)
            for path, x in trees.by_path(target).items()
        }
        return self._train_step.stack(trees.rebuild(target, leaves))

    def _arrays_to_store(self, unstacked: State) -> dict[str, Any]:
        """Returns the arrays to store. They include constant tables, but not a frozen base."""
        frozen = trees.by_path(unstacked.frozen)
        tables = {path: frozen[path] for path in self._train_step.frozen_plan.stored_paths}
        return _named(with_frozen(unstacked, trees.rebuild(unstacked.frozen, tables)))

    def _check_notes(self, where: Path, notes: dict[str, Any]) -> None:
        saved, methods = notes.get("methods", []), self._train_step.frozen_plan.methods
        if saved != methods:
            raise ValueError(
                f"{where} has the adapters {saved}, but this run has {methods}. {_FIX}"
            )
        for name, rows in self._unpadded_rows.items():
            if (saved := notes.get("table_rows", {}).get(name, rows)) != rows:
                raise ValueError(
                    f"In {where}, {name} has {saved} rows, but this run needs {rows}. {_FIX}"
                )

    def _check_arrays(
        self, where: Path, stored: dict[str, Any], wanted: dict[str, Any], params: dict[str, Any]
    ) -> None:
        """Raises if an array does not match, since Orbax would cast, truncate or drop it."""
        for name in sorted(wanted.keys() | stored.keys()):
            found, needed = stored.get(name), wanted.get(name)
            # An optimizer's array is padded like its parameter, whose name ends its own:
            # `optimizer.mu.tokens.weight.scales` belongs to `tokens.weight`.
            stem, _, field = name.rpartition(".")
            stem = stem if {f"{stem}.values", f"{stem}.scales"} <= wanted.keys() else name
            suffixes = (stem.split(".", dots)[-1] for dots in range(stem.count(".") + 1))
            param = next((suffix for suffix in suffixes if suffix in params), "")
            rows = self._unpadded_rows.get(param)
            if rows is not None and field == "scales" and params[param].ndim == 1:
                [rows] = scales_shape((rows,))
            if found is None or needed is None or not _matches(name, found, needed, rows):
                raise ValueError(
                    f"In {where}, {name} is {describe(found)}, but this run needs it to be "
                    f"{describe(needed)}. {_FIX}"
                )


def _find_damage_together(checkpoint: Path) -> str | None:
    damage = integrity.find_damage(checkpoint, jax.process_index(), jax.process_count())
    return multihost.first_report(damage)


def _matches(name: str, found: Any, needed: Any, rows: int | None) -> bool:
    """Returns whether the dtypes and shapes match, apart from any padding after `rows` rows."""
    if jax.dtypes.issubdtype(needed.dtype, jax.dtypes.prng_key):
        needed = jax.eval_shape(jax.random.key_data, needed.update(sharding=None))
    # The first release kept some Optax chains' state in 16 bits. Widening it loses nothing.
    may_widen = name.startswith("optimizer.") and needed.dtype == jnp.float32
    if found.dtype != needed.dtype and not (may_widen and found.dtype in _HALF_DTYPES):
        return False
    if rows is not None and len(found.shape) == needed.ndim > 0:
        return found.shape[0] >= rows and tuple(found.shape[1:]) == needed.shape[1:]
    return tuple(found.shape) == needed.shape


def _named(state: PyTree) -> dict[str, Any]:
    """Returns the arrays by their dotted names, without the empty ones, which Orbax refuses."""
    leaves, named = trees.by_path(state), dict[str, trees.KeyPath]()
    for path in leaves:
        if (first := named.setdefault(array_name(path), path)) != path:
            raise ValueError(
                f"{trees.name(first)} and {trees.name(path)} would both be saved as "
                f"{array_name(path)}. Rename the one that has a dot in its name."
            )
    return {name: leaves[path] for name, path in named.items() if leaves[path].size}
