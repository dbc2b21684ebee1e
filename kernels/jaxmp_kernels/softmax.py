"""Computes cross entropy and its gradient in one read of the logits, which the dlogits overwrite.

A thread block copies one token's row of logits into shared memory. It passes over that copy three
times: for the maximum, for the sum of exponentials, and to write `softmax - one_hot(target)`. A
longer row is cut into parts for the blocks of a cluster, which read each other's maxima and sums
from shared memory before the third pass. Either way global memory is read and written once.

When the vocabulary is split over devices, a collective must come between the sums and the dlogits.
So there is also a kernel for each half, `softmax_statistics` and `dlogits`, and they read twice.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from jaxmp_kernels import backend, hardware, launch
from jaxmp_kernels import softmax_xla as xla
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.softmax_xla import Statistics
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel("cross entropy", (9, 0), in_layer=True)
_VECTOR = 8
_CHUNK = 4096  # One iteration of a loop takes this many columns.
_MAX_CLUSTER = 8  # CUDA guarantees clusters of this many blocks.
# Several blocks fit on a multiprocessor, so that one computes while another waits for its copy.
_ROW_BYTES = 108 * hardware.KIB
_PART_BYTES = 40 * hardware.KIB


def losses_and_dlogits(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: int,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns each row's loss, and the gradient of `factors` times the losses in the logits' dtype.

    `logits` are (..., columns), with padding from column `vocab_size` on. The arithmetic is fp32.
    Every target must be below `vocab_size`.
    """
    arrays, reason = (logits, targets, factors, jnp.int32(vocab_size)), _unsupported(logits)
    return dispatch(
        KERNEL, implementation, _both_pallas, xla.losses_and_dlogits, (), arrays, reason
    )


def softmax_statistics(
    logits: jax.Array,
    targets: jax.Array,
    vocab_size: ArrayLike,
    *,
    implementation: Implementation = None,
) -> tuple[Statistics, jax.Array]:
    """Returns the statistics of the first `vocab_size` columns, and each row's target's logit.

    `logits` may be a shard of the vocabulary, with `targets` and `vocab_size` counted from its
    first column. A target in another shard then has a logit of 0.
    """
    arrays = logits, targets, jnp.asarray(vocab_size, jnp.int32)
    reason = _unsupported(logits)
    return dispatch(
        KERNEL, implementation, _statistics_pallas, xla.local_statistics, (), arrays, reason
    )


def dlogits(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: ArrayLike,
    statistics: Statistics,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """Returns the dlogits of a shard of the vocabulary, given the `statistics` of whole rows."""
    arrays = logits, targets, factors, jnp.asarray(vocab_size, jnp.int32), statistics
    reason = _unsupported(logits)
    return dispatch(KERNEL, implementation, _dlogits_pallas, xla.dlogits, (), arrays, reason)


def _unsupported(logits: jax.Array) -> str | None:
    if logits.shape[-1] % _VECTOR or logits.shape[-1] < THREADS or not logits.size:
        return (
            f"needs the vocabulary padded to a multiple of {_VECTOR} on each rank, and to at least "
            f"{THREADS}, not logits of shape {logits.shape}"
        )
    return None


def _merged(parts: Sequence[Statistics]) -> Statistics:
    maximum = functools.reduce(jnp.maximum, [part.maximum for part in parts])
    return Statistics(maximum, functools.reduce(jnp.add, [x.sum_exp_below(maximum) for x in parts]))


def _layout(width: int) -> Any:
    return plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, _VECTOR))


class _Part(NamedTuple):
    """Holds in shared memory the `width` logits of a row from column `first` on."""

    ref: Any
    row: jax.Array
    first: jax.Array
    width: int

    def start_copy(self, logits_ref: Any, arrived: Any) -> None:
        width = self.width - self.width % THREADS
        plgpu.copy_gmem_to_smem(
            logits_ref.at[self.row, pl.ds(self.first, width)],
            self.ref.at[pl.ds(0, width)],
            arrived,
            oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    def finish_copy(self, logits_ref: Any, arrived: Any) -> None:
        plgpu.barrier_wait(arrived)
        if self.width % THREADS:  # Mosaic's copies cannot end here, so the threads load the rest.
            start = self.width - THREADS
            window = logits_ref.at[self.row, pl.ds(self.first + start, THREADS)]
            rest = plgpu.load(window, layout=_layout(THREADS), optimized=False)
            self.ref[pl.ds(start, THREADS)] = rest

    def hide_padding(self, vocab_size: jax.Array) -> None:
        """Sets the padding to minus infinity, and the rest of the last 128 columns too."""
        real = jnp.clip(vocab_size - self.first, 0, self.width)

        @pl.loop(lax.div(real, THREADS), pl.cdiv(self.width, THREADS))
        def _(number: jax.Array) -> None:
            start = number * THREADS
            indices = plgpu.broadcasted_iota(jnp.int32, (THREADS,), 0, layout=_layout(THREADS))
            x = jnp.where(indices < real - start, self._read(start, THREADS), -jnp.inf)
            self.ref[pl.ds(start, THREADS)] = x.astype(self.ref.dtype)

    def statistics(self) -> Statistics:
        maximum = self._reduce(lambda x: x, jnp.maximum, jnp.max, xla.LOWEST)
        return Statistics(
            maximum, self._reduce(lambda x: jnp.exp(x - maximum), jnp.add, jnp.sum, 0)
        )

    def write_dlogits(
        self,
        logits_ref: Any,
        statistics: Statistics,
        target: jax.Array,
        factor: jax.Array,
        *,
        loss_ref: Any = None,
    ) -> None:
        scale = factor / statistics.sum_exp

        def write(start: Any, width: int) -> None:
            values = jnp.exp(self._read(start, width) - statistics.maximum) * scale
            logits_ref[self.row, pl.ds(self.first + start, width)] = values.astype(self.ref.dtype)

        if chunks := self.width // _CHUNK:
            pl.loop(0, chunks)(lambda i: write(i * _CHUNK, _CHUNK))
        for tail in _tails(self.width - self.width % THREADS):
            write(*tail)
        if self.width % THREADS:  # This window writes some columns again, with the same values.
            write(self.width - THREADS, THREADS)

        @pl.when((self.first <= target) & (target < self.first + self.width))
        def _() -> None:
            logit = self.ref[target - self.first].astype(jnp.float32)
            value = jnp.exp(logit - statistics.maximum) * scale - factor
            logits_ref[self.row, target] = value.astype(self.ref.dtype)
            if loss_ref is not None:
                loss_ref[self.row] = statistics.losses(logit)

    def _read(self, start: Any, width: int) -> jax.Array:
        window = self.ref.at[pl.ds(start, width)]
        return plgpu.load(window, layout=_layout(width), optimized=False).astype(jnp.float32)

    def _reduce(self, f: Callable[..., Any], combine: Any, reduce: Any, identity: float) -> Any:
        """Reduces `f(logits)`. `combine` is the elementwise form of `reduce`."""
        width = _round_up(self.width, THREADS)
        partials = [reduce(f(self._read(*tail))) for tail in _tails(width)]
        if chunks := width // _CHUNK:
            start = plgpu.layout_cast(jnp.full(_CHUNK, identity, jnp.float32), _layout(_CHUNK))
            lanes = lax.fori_loop(
                0, chunks, lambda i, x: combine(x, f(self._read(i * _CHUNK, _CHUNK))), start
            )
            partials.append(reduce(lanes))
        return functools.reduce(combine, partials, jnp.float32(identity))


def _round_up(x: int, multiple: int) -> int:
    return math.ceil(x / multiple) * multiple


def _tails(width: int) -> list[tuple[int, int]]:
    """Returns the start and width of what whole chunks leave: full vectors, and then the rest."""
    edges = sorted({width - width % _CHUNK, width - width % (THREADS * _VECTOR), width})
    return [(start, stop - start) for start, stop in itertools.pairwise(edges)]


def _part_widths(logits: jax.Array) -> list[int]:
    """Cuts a row into parts. They are equal, but for the last."""
    columns, itemsize = logits.shape[-1], logits.dtype.itemsize
    available = backend.target(logits).shared_memory or hardware.H100.shared_memory
    largest = min(_ROW_BYTES, available - 3 * KERNEL.shared_memory)  # Rounding up adds a little.
    if columns * itemsize <= largest:
        return [columns]
    count = math.ceil(columns * itemsize / _PART_BYTES)
    if columns * itemsize <= _MAX_CLUSTER * largest:
        count = min(count, _MAX_CLUSTER)
    width = _round_up(math.ceil(columns / count), THREADS * _VECTOR)
    widths = [width] * ((columns - THREADS) // width)
    return [*widths, columns - sum(widths)]


def _launch(
    body: Callable[..., None],
    logits: jax.Array,
    vocab_size: jax.Array,
    per_row: Any,
    outputs: Sequence[tuple[int, ...]],
    *,
    name: str,
    in_place: bool,
    in_clusters: bool = False,
) -> list[jax.Array]:
    """Runs `body(part, logits' ref, row's values, *output refs)` in a block for each part of a row.

    `outputs` are shapes. A block of a cluster also gets shared memory for its statistics, and
    two barriers.
    """
    widths, matrix = _part_widths(logits), logits.reshape(-1, logits.shape[-1])

    def kernel(logits_ref: Any, inputs: Any, *refs: Any) -> None:
        (size_ref, row_refs), (*others, part_ref, arrived) = inputs, refs
        row, number = lax.axis_index("row"), lax.axis_index("part")

        def run(width: int) -> None:
            part = _Part(part_ref, row, number * widths[0], width)
            part.start_copy(logits_ref, arrived)
            size, values = size_ref[0], jax.tree.map(lambda ref: ref[row], row_refs)
            part.finish_copy(logits_ref, arrived)
            part.hide_padding(size)
            body(part, logits_ref, values, *others)

        if widths[0] == widths[-1]:
            run(widths[0])
        else:
            lax.cond(number < len(widths) - 1, lambda: run(widths[0]), lambda: run(widths[-1]))

    scratch = [plgpu.SMEM((_round_up(max(widths), THREADS),), logits.dtype), plgpu.Barrier()]
    grid: dict[str, Any] = {"grid": (len(widths), len(matrix)), "grid_names": ("part", "row")}
    if in_clusters:
        grid = {"grid": (len(matrix),), "grid_names": ("row",)}
        grid |= {"cluster": (len(widths),), "cluster_names": ("part",)}
        barriers = plgpu.ClusterBarrier(collective_axes=("part",), num_barriers=2)
        scratch = [plgpu.SMEM((2,), jnp.float32), barriers, *scratch]
    inputs = vocab_size[None], jax.tree.map(jnp.ravel, per_row)
    return launch.launch(
        kernel if in_place else lambda inputs, *refs: kernel(*inputs, *refs),
        inputs if in_place else (matrix, inputs),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in outputs],
        name=name,
        overwritten=matrix if in_place else None,
        scratch_types=scratch,
        **grid,
    )


def _wait_for_cluster(barrier: Any) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


@jax.jit
def _statistics_pallas(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[Statistics, jax.Array]:
    def body(part: _Part, logits_ref: Any, values: None, statistics_ref: Any) -> None:
        for index, value in enumerate(part.statistics()):
            statistics_ref[part.row, lax.axis_index("part"), index] = value

    count = len(_part_widths(logits))
    outputs, name = [(targets.size, count, 2)], "softmax_statistics"
    [parts] = _launch(body, logits, vocab_size, None, outputs, name=name, in_place=False)
    parts = parts.reshape(*targets.shape, count, 2)
    statistics = _merged([Statistics(parts[..., i, 0], parts[..., i, 1]) for i in range(count)])
    return statistics, xla.gather_targets(logits, targets)


@jax.jit
def _dlogits_pallas(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: jax.Array,
    statistics: Statistics,
) -> jax.Array:
    def body(part: _Part, logits_ref: Any, values: Any) -> None:
        part.write_dlogits(logits_ref, *values)

    per_row = statistics, targets, factors
    [result] = _launch(body, logits, vocab_size, per_row, [], name="dlogits", in_place=True)
    return result.reshape(logits.shape)


@jax.jit
def _both_pallas(
    logits: jax.Array, targets: jax.Array, factors: jax.Array, vocab_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    count = len(_part_widths(logits))
    # The interpreter cannot read another block's shared memory.
    if count > (1 if backend.mode().interpret else _MAX_CLUSTER):
        statistics, target_logits = _statistics_pallas(logits, targets, vocab_size)
        losses = statistics.losses(target_logits)
        return losses, _dlogits_pallas(logits, targets, factors, vocab_size, statistics)

    def whole_row(part: _Part, logits_ref: Any, values: Any, loss_ref: Any) -> None:
        part.write_dlogits(logits_ref, part.statistics(), *values, loss_ref=loss_ref)

    def in_cluster(part: _Part, logits_ref: Any, values: Any, *refs: Any) -> None:
        loss_ref, own, barriers = refs
        own[0], own[1] = part.statistics()
        _wait_for_cluster(barriers.at[0])
        blocks = [plgpu.cluster_ref(own, {"part": jnp.int32(i)}) for i in range(count)]
        statistics = _merged([Statistics(ref[0], ref[1]) for ref in blocks])
        part.write_dlogits(logits_ref, statistics, *values, loss_ref=loss_ref)
        _wait_for_cluster(barriers.at[1])  # A block's shared memory ends with the block.

    losses, result = _launch(
        in_cluster if count > 1 else whole_row,
        logits,
        vocab_size,
        (targets, factors),
        [(targets.size,)],
        name="cross_entropy",
        in_place=True,
        in_clusters=count > 1,
    )
    return losses.reshape(targets.shape), result.reshape(logits.shape)
