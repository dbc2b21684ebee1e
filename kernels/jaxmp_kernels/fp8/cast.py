"""Casts matrices to FP8 and writes them, and their transposes, in one pass over memory.

The matrices may be an elementwise function of others, which then never exist in 16 bits. A thread
block copies a tile of each input to shared memory, and computes in fp32. For a transpose,
neighbouring threads exchange elements, so that each holds pairs that lie side by side there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import hardware, launch
from jaxmp_kernels.backend import Implementation, dispatch
from jaxmp_kernels.fp8.scaling import Copies, Quantized, amax, scale_for

KERNEL = hardware.Kernel("FP8 casts", (9, 0), shared_memory=47 * hardware.KIB, in_layer=True)
_TILE = 64
_SHAPE = 64, 64
_BAND = (
    16  # The grid is walked in bands of this many tiles, so transposed rows are written in runs.
)

type Elementwise = Callable[..., Sequence[jax.Array]]
"""It maps fp32 arrays to fp32 arrays. It must be hashable, as a key of the trace cache."""


def quantize(
    x: jax.Array,
    copies: Copies,
    scale: jax.Array | None = None,
    *,
    implementation: Implementation = None,
) -> Quantized:
    """Quantizes the matrix `x`, by default with the scale that its largest magnitude calls for.

    >>> from jaxmp_kernels.fp8 import E4M3
    >>> x = quantize(jnp.array([[0.3, -7.0]]), Copies(E4M3, matrix=True))
    >>> (x.matrix.astype(jnp.float32) * x.scale).tolist()
    [[0.3125, -7.0]]
    """
    scale = scale_for(amax(x), copies.dtype) if scale is None else scale
    return quantize_results(_identity, [x], [copies], [scale], implementation=implementation)[0]


def quantize_results(
    function: Elementwise,
    inputs: Sequence[jax.Array],
    copies: Sequence[Copies],
    scales: Sequence[jax.Array],
    *,
    implementation: Implementation = None,
) -> list[Quantized]:
    """Quantizes each result of `function(*inputs)`, which its scale must bring into range."""
    static, reason = (function, tuple(copies)), _unsupported(inputs[0].shape, inputs[0].dtype)

    @jax.custom_jvp
    def cast(*arrays: Any) -> list[jax.Array]:
        return dispatch(KERNEL, implementation, _pallas, _xla, static, arrays, reason)

    cast.defjvp(_refuse_a_derivative)
    written = iter(cast(list(inputs), list(scales)))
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


def _identity(x: jax.Array) -> list[jax.Array]:
    return [x]


def _refuse_a_derivative(*_: Any) -> NoReturn:
    raise TypeError(
        "A layer in FP8 has no second derivative, which a gradient penalty or a Hessian needs. "
        'Give that part of the model Policy.from_name("bf16-O2").'
    )


def _xla(
    function: Elementwise, copies: Sequence[Copies], inputs: Any, scales: Any
) -> list[jax.Array]:
    results, written = function(*(x.astype(jnp.float32) for x in inputs)), []
    for result, (dtype, *wanted), scale in zip(results, copies, scales, strict=True):
        matrix = (result * (1 / scale)).astype(dtype)
        written += [x for x, is_wanted in zip((matrix, matrix.T), wanted, strict=True) if is_wanted]
    return written


def _buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    width = min(shape[1], 128 // dtype.itemsize)
    swizzled = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width * dtype.itemsize)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=swizzled)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pallas(
    function: Elementwise, copies: Sequence[Copies], inputs: Any, scales: Any
) -> list[jax.Array]:
    shape = inputs[0].shape
    tile = _SHAPE
    grid = shape[0] // tile[0], shape[1] // tile[1]
    # Each output is a copy of one result, with a step of -1 through the axes if it is transposed.
    outputs = [
        (number, dtype, step)
        for number, (dtype, *wanted) in enumerate(copies)
        for step, is_wanted in zip((1, -1), wanted, strict=True)
        if is_wanted
    ]

    def kernel(operands: Any, *output_refs: Any, inboxes: Any, outboxes: Any, arrived: Any) -> None:
        input_refs, scale_refs = operands
        place = plgpu.planar_snake(lax.axis_index("tile"), grid, 0, _BAND)
        window = tuple(pl.ds(i * n, n) for i, n in zip(place, tile, strict=True))
        for ref, inbox in zip(input_refs, inboxes, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[window], inbox, arrived)
        factors = [1 / ref[0] for ref in scale_refs]
        plgpu.barrier_wait(arrived)
        loaded = [plgpu.load(inbox, layout=plgpu.Layout.WGMMA) for inbox in inboxes]
        results = function(*(x.astype(jnp.float32) for x in loaded))
        scaled = [x * factor for x, factor in zip(results, factors, strict=True)]
        for outbox, (number, dtype, step) in zip(outboxes, outputs, strict=True):
            x = scaled[number]
            if step < 0:
                x = plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED)
                outbox = outbox.transpose((1, 0))
            outbox[...] = x.astype(dtype)
        plgpu.commit_smem()
        for ref, outbox, (*_, step) in zip(output_refs, outboxes, outputs, strict=True):
            plgpu.copy_smem_to_gmem(outbox, ref.at[window[::step]])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return launch.launch(
        kernel,
        (inputs, [scale.reshape(1) for scale in scales]),
        [jax.ShapeDtypeStruct(shape[::step], dtype) for _, dtype, step in outputs],
        name="fp8_cast" if function is _identity else "fp8_activation",
        grid=(grid[0] * grid[1],),
        grid_names=("tile",),
        own_barriers=True,
        scratch_types={
            "inboxes": [_buffer(tile, x.dtype) for x in inputs],
            "outboxes": [_buffer(tile[::step], dtype) for _, dtype, step in outputs],
            "arrived": plgpu.Barrier(num_arrivals=len(inputs)),
        },
    )
