"""Makes every call to Orbax, to write and read a flat dictionary of arrays with JSON notes."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import jax
from etils import epath
from orbax.checkpoint import multihost
from orbax.checkpoint import v1 as ocp

from jaxmp.checkpoint import orbax_layout

_barriers = itertools.count()
_WRITING_BYTES = 4 * 2**30


class _LiteralPath(type(epath.Path())):  # type: ignore[misc]
    """Keeps `glob` from taking brackets and stars in the path's own name for a pattern.

    Orbax's default path does. It then finds none of its files, and writes no index.
    """

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(type(self), Path(self).glob(pattern))


def start_writing(
    where: Path, arrays: dict[str, Any], notes: dict[str, Any], timeout: int
) -> Callable[[], object]:
    """Returns once `arrays` are on the host, with a function that waits for the rest."""
    context = _context()
    context.array.saving.use_replica_parallel = False  # In spread.py, later replicas are zeros.
    context.asynchronous.timeout_secs = timeout
    # Without a limit, Orbax encodes every array before it writes any, which takes the host's memory
    # for a second copy of the state. It refuses a shard as large as the limit.
    sizes = [x.data.nbytes for array in arrays.values() for x in array.addressable_shards]
    if sum(sizes) > _WRITING_BYTES:
        context.memory.write_concurrent_bytes = max(_WRITING_BYTES, 2 * max(sizes))
    with context, jax.set_mesh(None):
        return ocp.save_async(where.resolve(), arrays, custom_metadata=notes).result


def new_barrier(timeout: int) -> Callable[[str], None]:
    """Returns a function that waits, in any thread, until all processes call it with one name."""
    wait, number = multihost.get_barrier_sync_fn(), next(_barriers)
    return lambda name: wait(key=f"jaxmp_{number}_{name}", timeout_ms=1000 * timeout)


def check_names(where: Path, names: list[str]) -> None:
    if missing := sorted(set(names) - _metadata(where).keys()):
        raise OSError(f"it was written, but Orbax does not find {missing[0]} in it")


def stored_arrays(where: Path) -> dict[str, Any]:
    """Returns the shape and dtype of each array by name, without any rows that ZeRO added."""
    with _explaining_failure(where):
        arrays, shapes = _metadata(where), orbax_layout.custom_metadata(where).get("shapes", {})
        return arrays | {n: jax.ShapeDtypeStruct(x, arrays[n].dtype) for n, x in shapes.items()}


def read(where: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    """Loads the `wanted` arrays, padded or truncated to the shapes of these abstract values."""
    with _explaining_failure(where), _reading():
        return ocp.load(where.resolve(), wanted)


def is_timeout(error: BaseException) -> bool:
    """Returns whether a save ran out of time, in Orbax or at a barrier between the processes."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return error.error_code_string == "DEADLINE_EXCEEDED"
    return isinstance(error, TimeoutError) and error.errno is None  # A file system sets errno.


def describe(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"


def short_cause(error: BaseException) -> str:
    """Shortens an error for display. TensorStore's fill a page, and have errno only as text."""
    if isinstance(error.__cause__, OSError):
        error = error.__cause__
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return re.split(r"\n| \[source locations| Barrier used", str(error))[0].rstrip(".")


def _context() -> Any:
    context = ocp.Context()
    context.file.path_class = _LiteralPath
    return context


def _metadata(where: Path) -> dict[str, Any]:
    with _reading():
        if (arrays := ocp.metadata(where.resolve()).metadata) is None:  # Orbax only logs why.
            raise ValueError("Orbax finds no arrays in it")
        return arrays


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
def _explaining_failure(where: Path) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Orbax raises errors of many types for a bad file.
        raise ValueError(
            f"Could not read {where}: {short_cause(error)}. If it is damaged, move it out of that "
            "folder to use the one before it."
        ) from error
