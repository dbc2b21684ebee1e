"""Names the settings that would help a run that has too little device memory."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

import jax

from jaxmp.config.schema import TrainConfig
from jaxmp.plan import remedies, text
from jaxmp.plan.estimate import memory_of
from jaxmp.plan.hardware import LARGEST_SHARE, MARGIN
from jaxmp.trainer import gpu_memory


@contextlib.contextmanager
def explaining_memory(config: TrainConfig, data: int) -> Iterator[None]:
    """Turns XLA's out-of-memory error into one with advice. `data` is the data axis's size."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if (cause := _failed_allocation(error)) is None:
            raise
        config = dataclasses.replace(config, mesh=dataclasses.replace(config.mesh, data=data))
        lines = [
            f"A device ran out of memory ({cause}).",
            *_advice(config, data),
            "More devices can shard the model: see --zero-stage, --mesh.tensor, --mesh.pipeline.",
            "`jaxmp plan`, with the same preset and settings, says what fits.",
        ]
        raise MemoryError("\n".join(lines)) from error


def _failed_allocation(error: Exception) -> str | None:
    """Returns XLA's description of a failed allocation, or None for any other error.

    This has to match text. The status code is RESOURCE_EXHAUSTED if the allocation fails at once,
    but INTERNAL if it fails during asynchronous dispatch, and a ValueError has no code at all.
    """
    line = re.search(r"(?i).*(out of memory|out_of_memory|failed to allocate).*", str(error))
    return line and line[0].rpartition("RESOURCE_EXHAUSTED: ")[2].partition(" [")[0].rstrip(".")


def _advice(config: TrainConfig, data: int) -> Iterator[str]:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit and (share := gpu_memory.share()) < LARGEST_SHARE:
        yield f"JAX takes {share:.0%} of a GPU now. {text.LARGER_SHARE} gives it more."
    # A CPU reports no limit. If the plan fits although the run did not, the plan has missed the
    # cause, such as another program on the GPU. In both cases no remedy can be verified.
    if not limit or memory_of(config).total * (1 + MARGIN) <= limit:
        yield "These settings save memory, though one alone may not be enough:"
        batches = remedies.smaller_micro_batches(config, data)
        for saving in (*batches[-1:], *remedies.other_savings(config, data)):
            yield f"  {saving.flags:<52} {saving.effect}"
    elif found := remedies.Search(config).remedies(limit / (1 + MARGIN)):
        yield f"By the plan, it fits in the present {limit / 2**30:.2f} GiB with any one line:"
        yield from text.describe_remedies(found)
    else:
        yield f"No smaller micro-batch or other saving fits in {limit / 2**30:.2f} GiB."
