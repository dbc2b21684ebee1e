"""Defines the ring buffer in shared memory through which warpgroups pass blocks to each other."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels.attention.warpgroups import CONSUMERS


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Ring:
    """Passes items from writers to readers through shared memory. Both count the items from 0.

    Each buffer has a slot for every item in flight. Every reader must read and free every item.
    """

    buffers: list[Any]
    filled: Any
    freed: Any

    @classmethod
    def of(cls, *buffers: Any, writers: int | None = None, readers: int = CONSUMERS) -> "Ring":
        """Returns the scratch types of a ring, which by default `fill` writes."""
        slots = buffers[0].shape[0]
        filled = plgpu.Barrier(num_arrivals=writers or len(buffers), num_barriers=slots)
        return cls(list(buffers), filled, plgpu.Barrier(num_arrivals=readers, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.buffers[0].shape[0]

    def _slot(self, item: Any) -> jax.Array:
        return lax.rem(jnp.uint32(item), jnp.uint32(self.slots)).astype(jnp.int32)

    def at(self, item: Any) -> list[Any]:
        return [buffer.at[self._slot(item)] for buffer in self.buffers]

    def reserve(self, item: jax.Array) -> list[Any]:
        """Waits until the readers have freed the item's slot, and returns its buffers."""
        pl.when(item >= self.slots)(lambda: plgpu.barrier_wait(self.freed.at[self._slot(item)]))
        return self.at(item)

    def fill(self, item: jax.Array, *sources: Any) -> None:
        """Starts to copy the item from global memory."""
        for source, buffer in zip(sources, self.reserve(item), strict=True):
            self.copy(item, source, buffer)

    def copy(self, item: jax.Array, source: Any, destination: Any) -> None:
        """Starts to copy a part of a reserved item. Each copy counts as one of its writers."""
        plgpu.copy_gmem_to_smem(source, destination, self.filled.at[self._slot(item)])

    def publish(self, item: jax.Array) -> None:
        """Hands over an item that this warpgroup has stored itself."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[self._slot(item)])

    def read(self, item: jax.Array) -> list[Any]:
        plgpu.barrier_wait(self.filled.at[self._slot(item)])
        return self.at(item)

    def free(self, item: jax.Array) -> None:
        plgpu.barrier_arrive(self.freed.at[self._slot(item)])

    def close(self, items: jax.Array) -> None:
        """Lets a writer wait for the last items, so that no barrier is left in mid-phase."""
        pl.loop(0, jnp.minimum(items, self.slots))(lambda s: plgpu.barrier_wait(self.freed.at[s]))
