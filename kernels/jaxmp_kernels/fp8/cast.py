"""Casts matrices to FP8 and writes them, and their transposes, in one pass over memory.

The matrices may be an elementwise function of others, which then never exist in 16 bits. A thread
block copies a tile of each input to shared memory, and computes in fp32. For a transpose,
neighbouring threads exchange elements, so that each holds pairs that lie side by side there.

Where the scale is estimated from a sample, the kernel also checks each tile's maximum. It is then
launched again, to repeat the cast if a value did not fit, and otherwise to return at once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.fp8 import scaling
from jaxmp_kernels.fp8.scaling import Copies, Elementwise, Quantized, amax, identity, scale_for

KERNEL = hardware.Kernel("FP8 casts", (9, 0), shared_memory=49 * hardware.KIB, in_layer=True)
_TILE = 64
_BAND = 2  # Tiles are taken in pairs, which together fill the cache lines of a transpose.
_BLOCKS_PER_MULTIPROCESSOR = 8


def quantize(
    x: jax.Array,
    copies: Copies,
    estimate: jax.Array | None = None,
    *,
    implementation: Implementation = None,
) -> Quantized:
    """Quantizes the matrix `x`. An `estimate` must be what `estimate_scale` returns for it.

    >>> from jaxmp_kernels.fp8 import E4M3
    >>> x = quantize(jnp.array([[0.3, -7.0]]), Copies(E4M3, matrix=True))
    >>> (x.matrix.astype(jnp.float32) * x.scale).tolist()
    [[0.3125, -7.0]]
    """
    estimate = scaling.estimate_scale(x, copies.dtype) if estimate is None else estimate
    return _quantize(identity, [x], [copies], [estimate], implementation)[0]


def quantize_results(
    function: Elementwise,
    inputs: Sequence[jax.Array],
    copies: Sequence[Copies],
    *,
    implementation: Implementation = None,
) -> list[Quantized]:
    """Quantizes each result of `function(*inputs)`."""
    estimates = scaling.estimate_scales(function, inputs, [x.dtype for x in copies])
    return _quantize(function, inputs, copies, estimates, implementation)


class _Cast(NamedTuple):
    function: Elementwise
    copies: tuple[Copies, ...]
    is_sampled: bool

    def outputs(self) -> list[tuple[int, jnp.dtype, int]]:
        """Lists each output's result, dtype and step through the axes: -1 if it is transposed."""
        return [
            (number, dtype, step)
            for number, (dtype, *wanted) in enumerate(self.copies)
            for step, is_wanted in zip((1, -1), wanted, strict=True)
            if is_wanted
        ]

    def raised(self, number: int, estimate: jax.Array, largest: jax.Array) -> jax.Array:
        """Returns a result's estimated scale, or a larger one if `largest` does not fit."""
        return lax.max(estimate, scale_for(largest, self.copies[number].dtype))


def _quantize(
    function: Elementwise,
    inputs: Sequence[jax.Array],
    copies: Sequence[Copies],
    estimates: Sequence[jax.Array],
    implementation: Implementation,
) -> list[Quantized]:
    static = _Cast(function, tuple(copies), scaling.is_sampled(inputs))
    reason = _unsupported(inputs[0].shape, inputs[0].dtype)

    @jax.custom_jvp
    def cast(*arrays: Any) -> tuple[Any, Any]:
        return dispatch(KERNEL, implementation, _pallas, _xla, (static,), arrays, reason)

    cast.defjvp(_refuse_a_derivative)
    written, scales = map(iter, cast(list(inputs), list(estimates)))
    return [
        Quantized(next(written) if matrix else None, next(written) if transposed else None, scale)
        for (_, matrix, transposed), scale in zip(copies, scales, strict=True)
    ]


def _unsupported(shape: tuple[int, ...], dtype: Any) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return f"needs a 16-bit dtype, not {jnp.dtype(dtype)}"
    if any(length % _TILE or not length for length in shape):
        return f"needs a multiple of {_TILE} rows and columns, not {shape}"
    return None


def _refuse_a_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "A layer in FP8 has no second derivative, which a gradient penalty or a Hessian needs. "
        "Give that part of the model a Policy with matmul=None, such as bf16-O2."
    )


def _xla(cast: _Cast, inputs: Any, estimates: Any) -> tuple[Any, Any]:
    results = cast.function(*(x.astype(jnp.float32) for x in inputs))
    scales = estimates
    if cast.is_sampled:
        scales = [cast.raised(i, estimates[i], amax(x)) for i, x in enumerate(results)]
    written = []
    for number, dtype, step in cast.outputs():
        matrix = (results[number] * (1 / scales[number])).astype(dtype)
        written.append(matrix.T if step < 0 else matrix)
    return written, scales


@functools.partial(jax.jit, static_argnums=0)
def _pallas(cast: _Cast, inputs: Any, estimates: Any) -> tuple[Any, Any]:
    shape, tiles = inputs[0].shape, inputs[0].size // _TILE**2
    outputs = [jax.ShapeDtypeStruct(shape[::step], dtype) for _, dtype, step in cast.outputs()]
    name = "fp8_cast" if cast.function is identity else "fp8_activation"

    def run(kernel: Any, scales: Any, *more: Any, blocks: int, **options: Any) -> list[Any]:
        return launch.launch(
            kernel,
            (inputs, *([x.reshape(1) for x in xs] for xs in (scales, *more))),
            grid=(blocks,),
            grid_names=("block",),
            own_barriers=True,
            scratch_types={
                "inboxes": [_buffer(x.dtype) for x in inputs],
                "outboxes": [_buffer(x.dtype) for x in outputs],
                "arrived": plgpu.Barrier(num_arrivals=len(inputs)),
            },
            **options,
        )

    def first(operands: Any, *refs: Any, **scratch: Any) -> None:
        output_refs, needed_refs = refs[: len(outputs)], refs[len(outputs) :]
        (input_refs, scale_refs), tile = operands, lax.axis_index("block")
        _cast_tile(cast, tile, input_refs, scale_refs, output_refs, needed_refs, **scratch)

    needed = [jax.ShapeDtypeStruct((tiles,), jnp.float32) for _ in estimates if cast.is_sampled]
    results = run(first, estimates, blocks=tiles, outputs=[*outputs, *needed], name=name)
    written, scales = results[: len(outputs)], list(map(amax, results[len(outputs) :]))
    if not cast.is_sampled:
        return written, estimates

    # A lax.cond would make the host wait for the GPU, so the kernel decides. It has few blocks.
    blocks = min(tiles, _BLOCKS_PER_MULTIPROCESSOR * launch.multiprocessors())

    def again(output_refs: Any, operands: Any, **scratch: Any) -> None:
        input_refs, scale_refs, estimate_refs = operands
        is_raised = (a[0] > b[0] for a, b in zip(scale_refs, estimate_refs, strict=True))

        @pl.when(functools.reduce(jnp.logical_or, is_raised))
        def _() -> None:
            @pl.loop(lax.axis_index("block"), tiles, step=blocks)
            def _(tile: jax.Array) -> None:
                _cast_tile(cast, tile, input_refs, scale_refs, output_refs, (), **scratch)

    options: Any = {"outputs": [], "overwritten": written, "name": f"{name}_again"}
    return run(again, scales, estimates, blocks=blocks, **options)[-1], scales


def _buffer(dtype: Any) -> Any:
    swizzled = plgpu.TilingTransform((8, _TILE)), plgpu.SwizzleTransform(_TILE * dtype.itemsize)  # type: ignore[abstract]
    return plgpu.SMEM((_TILE, _TILE), dtype, transforms=swizzled)


def _cast_tile(
    cast: _Cast,
    tile: jax.Array,
    input_refs: Any,
    scale_refs: Any,
    output_refs: Any,
    needed_refs: Any,
    *,
    inboxes: Any,
    outboxes: Any,
    arrived: Any,
) -> None:
    """Casts one tile and, given `needed_refs`, writes there the scales that it needs."""
    rows, columns = (length // _TILE for length in input_refs[0].shape)
    place = plgpu.planar_snake(tile, (rows, columns), 0, _BAND)
    window = tuple(pl.ds(i * _TILE, _TILE) for i in place)
    for ref, inbox in zip(input_refs, inboxes, strict=True):
        plgpu.copy_gmem_to_smem(ref.at[window], inbox, arrived)
    scales = [ref[0] for ref in scale_refs]
    plgpu.barrier_wait(arrived)
    loaded = [plgpu.load(inbox, layout=plgpu.Layout.WGMMA) for inbox in inboxes]
    results = cast.function(*(x.astype(jnp.float32) for x in loaded))
    scaled = [x * (1 / scale) for x, scale in zip(results, scales, strict=True)]
    for outbox, (number, dtype, step) in zip(outboxes, cast.outputs(), strict=True):
        x = scaled[number]
        if step < 0:
            x = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
            outbox = outbox.transpose((1, 0))
        outbox[...] = x.astype(dtype)
    row_maxima = [amax(x, 1) for x in results[: len(needed_refs)]]
    plgpu.commit_smem()
    for ref, outbox, (*_, step) in zip(output_refs, outboxes, cast.outputs(), strict=True):
        plgpu.copy_smem_to_gmem(outbox, ref.at[window[::step]])
    for number, ref in enumerate(needed_refs):
        ref[tile] = cast.raised(number, scales[number], amax(row_maxima[number]))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
