"""Asynchronous Orbax checkpoints of the logical state, which any mesh can restore."""

from pathlib import Path
from types import TracebackType
from typing import Any, Self

from orbax.checkpoint import v1 as ocp

from jaxmp.optim import trees
from jaxmp.training.step import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    """A context manager. Leaving it waits for the last save, and raises if that failed."""

    def __init__(self, folder: Path, *, keep: int) -> None:
        self._folder = folder
        self._checkpointer = ocp.training.Checkpointer(
            folder.resolve(),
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

    def save(self, step: int, state: TrainState) -> None:
        """Returns once `state` is copied to the host. Raises if the save before this one failed."""
        self._checkpointer.save_async(
            step, _named(state), force=True, custom_metadata={"format_version": FORMAT_VERSION}
        )

    def restore(self, step: int, target: TrainState) -> TrainState:
        """Loads a checkpoint in the shardings of the abstract state `target`."""
        where, wanted = self._folder / str(step), _named(target)
        stored = self._checkpointer.metadata(step)
        version = (stored.custom_metadata or {}).get("format_version")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{where} has checkpoint format {version}, but this jaxmp reads format "
                f"{FORMAT_VERSION}. Upgrade jaxmp."
            )
        # Orbax would cast or drop what does not match.
        for name in sorted(wanted.keys() | stored.metadata.keys()):
            found, needed = _describe(stored.metadata.get(name)), _describe(wanted.get(name))
            if found != needed:
                raise ValueError(
                    f"In {where}, {name} is {found}, but this run needs it to be {needed}. "
                    "Resume with the run's own settings, or use another --out."
                )
        loaded = self._checkpointer.load(step, wanted)
        return trees.rebuild(
            target, {path: loaded[".".join(path)] for path in trees.by_path(target)}
        )


def _named(state: TrainState) -> dict[str, Any]:
    """Flat names keep the format independent of our classes."""
    return {".".join(path): leaf for path, leaf in trees.by_path(state).items()}


def _describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
