"""Asynchronous Orbax checkpoints of the logical state, which any mesh can restore."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from orbax.checkpoint import v1 as ocp

from jaxmp import hub
from jaxmp.models.pretrained import Pretrained, Shapes, Weights
from jaxmp.optim import trees
from jaxmp.optim.trees import PyTree
from jaxmp.parallel.stacks import assemble
from jaxmp.training.creation import ModelSource
from jaxmp.training.loading import open_pretrained
from jaxmp.training.state import State, with_frozen
from jaxmp.training.step import TrainStep
from jaxmp.training.stored_forms import Conversion
from jaxmp_kernels import join
from jaxmp_kernels.scaled import is_scaled, scales_shape

WHOLE_FORMAT, ADAPTER_FORMAT, SCALED_FORMAT = 1, 2, 3
"""The second leaves out the frozen base, and notes its fingerprint and the adapters' settings.

The third is either of them with fp16 or int8 moments, each as `NAME.values` and `NAME.scales`.
"""


class Checkpoints:
    """Saves the states of `train_step` in `folder`, and restores those that any mesh saved.

    A context manager: leaving it waits for the last save, and raises if that failed. In a job of
    several processes all use it together, and all must see the same `folder`.

    Of a model with adapters it saves those and their optimizer state, and not the frozen base.
    """

    def __init__(
        self, folder: str | os.PathLike[str], train_step: TrainStep, *, keep: int = 2
    ) -> None:
        self._folder, self._train_step = Path(folder), train_step
        self._table_rows = {_name(path): n for path, n in train_step.padded_tables.items()}
        context = ocp.Context()
        context.array.saving.use_replica_parallel = False  # See _on_whole_mesh.
        context.array.loading.enable_padding_and_truncation = True  # `restore` checks the shapes.
        context.pytree.loading.partial_load = True
        self._checkpointer = ocp.training.Checkpointer(
            self._folder.resolve(),
            context=context,
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),
            cleanup_tmp_directories=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._checkpointer.close()

    def latest_step(self) -> int | None:
        latest = self._checkpointer.latest
        return None if latest is None else latest.step

    def save(self, state: State) -> None:
        """Returns once `state` is copied to the host. Raises if the save before this one failed."""
        step, latest = int(state.step), self.latest_step()
        if latest is not None and step <= latest:
            raise ValueError(
                f"{self._folder} already holds step {latest}, so step {step} would not be the "
                "newest. Restore that one, or save to another folder."
            )
        mesh, fillers = state.step.sharding.mesh, {}  # type: ignore[attr-defined, var-annotated]
        frozen = self._train_step.frozen_plan
        arrays = self._saved(self._train_step.unstack(with_frozen(state, frozen.refreshed(state))))
        notes = {"format_version": WHOLE_FORMAT, "table_rows": self._table_rows}
        if base := frozen.identity(state.frozen):
            notes |= {"format_version": ADAPTER_FORMAT, "base": base, "methods": frozen.methods}
        if any(map(is_scaled, jax.tree.leaves(state.optimizer, is_scaled))):
            notes["format_version"] = SCALED_FORMAT
        with jax.set_mesh(None):
            self._checkpointer.save_async(
                step,
                {name: _on_whole_mesh(x, mesh, fillers) for name, x in arrays.items()},
                force=True,
                custom_metadata=notes,
            )

    def restore(
        self,
        step: int | None = None,
        *,
        base: ModelSource | Pretrained | hub.Name | None = None,
        on_conversion: Callable[[str], object] | None = None,
    ) -> State:
        """Loads a checkpoint, by default the newest. Each device reads only its own part.

        Frozen weights come from `base`: what `TrainStep.init` was given, if anything, or its name
        or folder. Others than those that the adapters were trained on are refused.

        So are other moment dtypes and another master mode, unless `on_conversion` is given. Then
        they are converted, and it is told of each change and of what that loses (pass `print`).
        """
        step = self.latest_step() if step is None else step
        if step is None or not (where := self._folder / str(step)).is_dir():
            which = "" if step is None else f" of step {step}"
            raise FileNotFoundError(f"{self._folder} holds no checkpoint{which}.")
        abstract, stored = self._train_step.abstract_state(), self._checkpointer.metadata(step)
        types = self._train_step.unstack(abstract)
        conversion = Conversion(stored.metadata, types)
        self._check(where, stored, conversion.as_stored(self._saved(types)), _named(types.params))
        if (changes := conversion.describe()) and on_conversion is None:
            raise ValueError(
                f"To restore {where}, this run would convert {'; and '.join(changes)}. Allow that "
                "with restore(on_conversion=print), or use the settings that it was saved with."
            )
        base = open_pretrained(base) if isinstance(base, str | os.PathLike) else base
        frozen = self._train_step.load_frozen(base)
        if self._train_step.frozen_plan.identity(frozen) != stored.custom_metadata.get("base"):
            if isinstance(base, Pretrained):
                raise another_base(where, base.name, "Give the one that it began with.")
            raise another_base(where, "this model's", "Pass that one to restore, as base.")
        target = self._train_step.unstack(with_frozen(abstract, frozen))
        wanted = conversion.as_stored(self._saved(target))
        with jax.set_mesh(None):
            own = {name: x for name, x in wanted.items() if x.sharding.addressable_devices}
            loaded = self._checkpointer.load(step, own)
        loaded |= {name: assemble([], x) for name, x in wanted.items() if name not in own}
        conversion.apply(loaded)
        if on_conversion is not None:
            for change in changes:
                on_conversion(f"Converted {change}.")
        leaves = {path: loaded.get(_name(path), x) for path, x in trees.by_path(target).items()}
        return self._train_step.stack(trees.rebuild(target, leaves))

    def _saved(self, unstacked: State) -> dict[str, Any]:
        frozen = trees.by_path(unstacked.frozen)
        tables = {path: frozen[path] for path in self._train_step.frozen_plan.tables}
        return _named(with_frozen(unstacked, trees.rebuild(unstacked.frozen, tables)))

    def _check(
        self, where: Path, stored: Any, wanted: dict[str, Any], params: dict[str, Any]
    ) -> None:
        """Orbax would cast, cut or drop what does not match."""
        notes, fix = (
            stored.custom_metadata or {},
            "Resume with the settings that it was saved with.",
        )
        _check_version(where, notes)
        if (theirs := notes.get("methods", [])) != (ours := self._train_step.frozen_plan.methods):
            raise ValueError(f"{where} has the adapters {theirs}, but this run has {ours}. {fix}")
        for table, rows in self._table_rows.items():
            if (saved := notes.get("table_rows", {}).get(table, rows)) != rows:
                raise ValueError(
                    f"In {where}, {table} has {saved} rows, but this run needs {rows}. {fix}"
                )
        for name in sorted(wanted.keys() | stored.metadata.keys()):
            found, needed = stored.metadata.get(name), wanted.get(name)
            # An array mirrors the longest parameter name in which its own ends.
            stem, _, part = name.rpartition(".")
            stem = stem if {f"{stem}.values", f"{stem}.scales"} <= wanted.keys() else name
            endings = (stem.split(".", dots)[-1] for dots in range(stem.count(".") + 1))
            mirrored = next((ending for ending in endings if ending in params), "")
            used = self._table_rows.get(mirrored)
            if used is not None and part == "scales" and params[mirrored].ndim == 1:
                [used] = scales_shape((used,))
            if not _fits(found, needed, used):
                raise ValueError(
                    f"In {where}, {name} is {_describe(found)}, but this run needs it to be "
                    f"{_describe(needed)}. {fix}"
                )


def another_base(where: Path, given: str, fix: str) -> ValueError:
    return ValueError(f"The adapter in {where} was trained on another base than {given}. {fix}")


def read_base_identity(where: Path) -> str | None:
    notes = ocp.metadata(where.resolve()).custom_metadata or {}
    _check_version(where, notes)
    return notes.get("base")


def read_weights(where: Path, shapes: Shapes) -> Weights:
    """The fp32 masters in one checkpoint of a run, on the host."""
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    with context, jax.set_mesh(None):
        stored = ocp.metadata(where.resolve())
        _check_version(where, stored.custom_metadata or {})
        homes = ("params", "optimizer.remainder", "optimizer.master")
        names = {path: [f"{home}.{_name(path)}" for home in homes] for path in shapes}
        wanted = {
            name: np.broadcast_to(np.zeros((), found.dtype), found.shape)
            for own in names.values()
            for name in own
            if (found := stored.metadata.get(name)) is not None
        }
        arrays = ocp.load(where.resolve(), wanted)
    weights = {}
    for path, shape in shapes.items():
        value, remainder, master = (arrays.pop(name, None) for name in names[path])
        if value is None or value.shape[1:] != shape[1:] or len(value) < shape[0]:
            raise ValueError(
                f"In {where}, {_name(path)} is {_describe(value)}, but the run's settings call for "
                f"the shape {shape}. Restore the run.json that it was saved with."
            )
        if remainder is not None:
            with jax.set_mesh(None):
                master = np.asarray(join(value, remainder))
        weights[path] = (value if master is None else master)[: shape[0]]
    return weights


def _check_version(where: Path, notes: dict[str, Any]) -> None:
    if (version := notes.get("format_version")) not in range(1, SCALED_FORMAT + 1):
        raise ValueError(
            f"{where} has checkpoint format {version}, but this jaxmp reads formats up to "
            f"{SCALED_FORMAT}. Upgrade jaxmp."
        )


def _on_whole_mesh(x: jax.Array, mesh: Mesh, fillers: dict[Any, jax.Array]) -> jax.Array:
    """Orbax refuses an array that lies within one process of several, as a stage's may.

    It writes only an array's first replica. So the stage goes first in a mesh of all devices, and
    the others hold zeros that are never read. No process sends or copies a block.
    """
    own: NamedSharding = x.sharding  # type: ignore[assignment]
    if own.mesh.size == mesh.size:
        return x
    rank = list(mesh.devices[:, 0, 0]).index(next(iter(own.mesh.devices.flat)))
    rolled = Mesh(np.roll(mesh.devices, -rank, 0), mesh.axis_names, axis_types=mesh.axis_types)
    like = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(rolled, own.spec))
    if like not in fillers:
        fillers[like] = assemble([], like)
    return assemble([fillers[like], x], like)


def _fits(found: Any, needed: Any, rows: int | None) -> bool:
    """A table may have other padding after its `rows`."""
    if found is None or needed is None:
        return False
    if jax.dtypes.issubdtype(needed.dtype, jax.dtypes.prng_key):
        needed = jax.eval_shape(jax.random.key_data, needed.update(sharding=None))
    if found.dtype != needed.dtype:
        return False
    if rows is not None and len(found.shape) == needed.ndim > 0:
        return found.shape[0] >= rows and tuple(found.shape[1:]) == needed.shape[1:]
    return tuple(found.shape) == needed.shape


def _named(state: PyTree) -> dict[str, Any]:
    """Flat names keep the format independent of our classes."""
    return {_name(path): leaf for path, leaf in trees.by_path(state).items()}


def _name(path: Collection[str]) -> str:
    return ".".join(path)


def _describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
