"""Computes cross entropy and its gradient in one read of the logits, which the dlogits overwrite.

A thread block copies one token's row of logits into shared memory. It passes over that copy three
times: for the maximum, for the sum of exponentials, and to write `softmax - one_hot(target)`. A
longer row is cut into parts for the blocks of a cluster, which exchange their maxima and sums
before the third pass. Either way global memory is read and written once.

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
from jaxlib.mlir.dialects import llvm

from jaxmp_kernels import backend, hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.tiling import THREADS

KERNEL = hardware.Kernel("cross entropy", (9, 0), in_layer=True)
_VECTOR = 8
_CHUNK = 4096  # One iteration of a loop takes this many columns.
_MAX_CLUSTER = 8  # CUDA guarantees clusters of this many blocks.
# Several blocks fit on a multiprocessor, so that one computes while another waits for its copy.
_ROW_BYTES = 108 * hardware.KIB
_PART_BYTES = 52 * hardware.KIB
# It stands for the maximum of no logits. Minus infinity would give NaN when it is subtracted.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Statistics(NamedTuple):
    """Holds each row's largest logit, and its sum of `exp(logit - maximum)`, in fp32."""

    maximum: jax.Array
    sum_exp: jax.Array

    def sum_exp_below(self, maximum: jax.Array) -> jax.Array:
        """Returns the sum for a larger `maximum`, so that it can be added to other columns'."""
        return self.sum_exp * jnp.exp(self.maximum - maximum)

    def losses(self, target_logits: jax.Array) -> jax.Array:
        return jnp.log(self.sum_exp) + (self.maximum - target_logits)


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
    return dispatch(KERNEL, implementation, _both_pallas, _both_xla, (), arrays, reason)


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
    return dispatch(KERNEL, implementation, _statistics_pallas, statistics_xla, (), arrays, reason)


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
    return dispatch(KERNEL, implementation, _dlogits_pallas, dlogits_xla, (), arrays, reason)


def _unsupported(logits: jax.Array) -> str | None:
    if logits.shape[-1] % _VECTOR or logits.shape[-1] < THREADS or not logits.size:
        return f"needs rows of a multiple of {_VECTOR} columns, from {THREADS}, not {logits.shape}"
    return None


def _fp32_logits(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits in fp32 with the padding at minus infinity, and a mask of the targets."""
    columns = lax.broadcast_to_rank(jnp.arange(logits.shape[-1]), logits.ndim)
    x = jnp.where(columns < vocab_size, logits.astype(jnp.float32), -jnp.inf)
    return x, columns == targets[..., None]


def statistics_xla(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[Statistics, jax.Array]:
    x, is_target = _fp32_logits(logits, targets, vocab_size)
    maximum = x.max(-1, initial=_LOWEST)
    sum_exp = jnp.exp(x - maximum[..., None]).sum(-1)
    return Statistics(maximum, sum_exp), jnp.where(is_target, x, 0).sum(-1)


def dlogits_xla(
    logits: jax.Array,
    targets: jax.Array,
    factors: jax.Array,
    vocab_size: jax.Array,
    statistics: Statistics,
) -> jax.Array:
    x, is_target = _fp32_logits(logits, targets, vocab_size)
    scaled = jnp.exp(x - statistics.maximum[..., None]) * (factors / statistics.sum_exp)[..., None]
    return (scaled - jnp.where(is_target, factors[..., None], 0)).astype(logits.dtype)


def _both_xla(
    logits: jax.Array, targets: jax.Array, factors: jax.Array, vocab_size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    statistics, target_logits = statistics_xla(logits, targets, vocab_size)
    losses = statistics.losses(target_logits)
    return losses, dlogits_xla(logits, targets, factors, vocab_size, statistics)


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
        maximum = self._reduce(lambda x: x, jnp.maximum, jnp.max, _LOWEST)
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

    `outputs` are shapes. A block of a cluster also gets that cluster's barrier.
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
        scratch.insert(0, plgpu.ClusterBarrier(collective_axes=("part",)))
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


def _store(ref: Any, part: _Part, statistics: Statistics) -> None:
    """Stores a part's statistics in `ref`, which is (rows, parts, 2)."""
    for index, value in enumerate(statistics):
        ref[part.row, lax.axis_index("part"), index] = value


def _wait_for_cluster(barrier: Any) -> None:
    """Returns when every block of the cluster is here, and can read what the others have stored."""

    _fence(llvm.AtomicOrdering.release)
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
    _fence(llvm.AtomicOrdering.acquire)


def _fence(ordering: Any) -> None:
    """Orders memory accesses for the whole cluster, which a barrier does only within a block."""

    @plgpu.inline_mgpu()
    def fence(_: Any) -> None:
        llvm.fence(ordering, syncscope="cluster")

    if not backend.mode().interpret:
        fence()


@jax.jit
def _statistics_pallas(
    logits: jax.Array, targets: jax.Array, vocab_size: jax.Array
) -> tuple[Statistics, jax.Array]:
    def body(part: _Part, logits_ref: Any, values: None, statistics_ref: Any) -> None:
        _store(statistics_ref, part, part.statistics())

    count = len(_part_widths(logits))
    outputs, name = [(targets.size, count, 2)], "softmax_statistics"
    [parts] = _launch(body, logits, vocab_size, None, outputs, name=name, in_place=False)
    parts = parts.reshape(*targets.shape, count, 2)
    statistics = _merged([Statistics(parts[..., i, 0], parts[..., i, 1]) for i in range(count)])
    is_here = (targets >= 0) & (targets < logits.shape[-1])
    picked = jnp.take_along_axis(logits, targets[..., None], -1, mode="clip")[..., 0]
    return statistics, jnp.where(is_here, picked.astype(jnp.float32), 0)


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
    if count > _MAX_CLUSTER:
        statistics, target_logits = _statistics_pallas(logits, targets, vocab_size)
        losses = statistics.losses(target_logits)
        return losses, _dlogits_pallas(logits, targets, factors, vocab_size, statistics)

    def body(part: _Part, logits_ref: Any, values: Any, loss_ref: Any, *exchange: Any) -> None:
        statistics = part.statistics()
        if exchange:
            ref, barrier = exchange
            _store(ref, part, statistics)
            _wait_for_cluster(barrier)
            stored = [Statistics(ref[part.row, i, 0], ref[part.row, i, 1]) for i in range(count)]
            statistics = _merged(stored)
        part.write_dlogits(logits_ref, statistics, *values, loss_ref=loss_ref)

    outputs = [(targets.size,), (targets.size, count, 2)][: 1 + (count > 1)]
    options: dict[str, Any] = {"name": "cross_entropy", "in_place": True, "in_clusters": count > 1}
    losses, *_, result = _launch(body, logits, vocab_size, (targets, factors), outputs, **options)
    return losses.reshape(targets.shape), result.reshape(logits.shape)
