"""Every call to Orbax. A checkpoint is a flat dictionary of arrays, and some notes."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding
from orbax.checkpoint import multihost
from orbax.checkpoint import v1 as ocp

from jaxmp.engine.pipeline.stacks import assemble

_barriers = itertools.count()


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """Orbax's own paths take the brackets and stars in a folder's name for a pattern.

    It would then find none of its own files, and leave out the checkpoint's index.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


def start_writing(
    where: Path, arrays: dict[str, Any], mesh: Mesh, notes: dict[str, Any], timeout: int
) -> Callable[[], object]:
    """Returns once `arrays` are on the host, with a function that waits for the rest."""
    context, fillers = _context(), dict[Any, jax.Array]()
    context.array.saving.use_replica_parallel = False  # See _on_whole_mesh.
    context.asynchronous.timeout_secs = timeout
    with context, jax.set_mesh(None):
        arrays = {name: _on_whole_mesh(x, mesh, fillers) for name, x in arrays.items()}
        return ocp.save_async(where.resolve(), arrays, custom_metadata=notes).result


def new_barrier(timeout: int) -> Callable[[str], None]:
    """Returns a function that waits, in any thread, until all processes call it with one name."""
    wait, number = multihost.get_barrier_sync_fn(), next(_barriers)
    return lambda name: wait(key=f"jaxmp_{number}_{name}", timeout_ms=1000 * timeout)


def check_names(where: Path, names: list[str]) -> None:
    """Raises unless Orbax opens the checkpoint and finds all of the arrays `names` in it."""
    if missing := sorted(set(names) - _types(where).keys()):
        raise OSError(f"it was written, but Orbax does not find {missing[0]} in it")


def stored_types(where: Path) -> dict[str, Any]:
    with _explaining(where):
        return _types(where)


def read(where: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    with _explaining(where), _reading():
        return ocp.load(where.resolve(), wanted)


def is_timeout(error: BaseException) -> bool:
    is_ours = isinstance(error, TimeoutError) and error.errno is None  # Not the file system's.
    return is_ours or "DEADLINE_EXCEEDED" in str(error)


def describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def short_cause(error: BaseException) -> str:
    """TensorStore's own text runs to a page."""
    if isinstance(error.__cause__, OSError):
        error = error.__cause__
    code = re.search(r"os_error_code='(\d+)'", str(error))
    if code:
        return os.strerror(int(code[1]))
    return re.split(r"\n| \[source locations| Barrier used", str(error))[0].rstrip(".")


def _context() -> Any:
    context = ocp.Context()
    context.file.path_class = _LiteralPath
    return context


def _types(where: Path) -> dict[str, Any]:
    with _reading():
        if (types := ocp.metadata(where.resolve()).metadata) is None:  # Orbax only logs why.
            raise ValueError("Orbax finds no arrays in it")
        return types


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    context = _context()
    context.array.loading.enable_padding_and_truncation = True  # The callers check the shapes.
    context.pytree.loading.partial_load = True
    # Each process reads alone. Otherwise the first to finish gives the others only 300 s more.
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    with context, jax.set_mesh(None):
        yield


@contextlib.contextmanager
def _explaining(where: Path) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Orbax has no one type for it.
        raise ValueError(
            f"Could not read {where}: {short_cause(error)}. If it is damaged, move it out of that "
            "folder to use the one before it."
        ) from error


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
