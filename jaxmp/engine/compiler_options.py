"""The XLA options with which a training step is compiled for GPUs."""

from typing import Any

from jax.sharding import AbstractMesh, Mesh

from jaxmp.mesh import TENSOR

_GPU_OPTIONS = {
    # cuBLAS adds a weight gradient to its fp32 accumulator within the matmul; Triton does not.
    "xla_gpu_enable_triton_gemm": False,
    # Merged query, key and value matmuls have to be sliced and joined again for cuDNN.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
_SEVERAL_GPUS_OPTIONS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # With 1, a layer's tensor collectives and a gradient's reduction would take turns.
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
    # The reducer has already made its buckets. If XLA merged them, each would wait for the rest.
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**10,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**10,
}
# The tensor collectives would crowd out ZeRO-3's gathers. Without them, 4 overlaps less than 2.
_GATHERING_OPTIONS = {"xla_gpu_experimental_parallel_collective_overlap_limit": 4}


def for_mesh(mesh: Mesh | AbstractMesh, *, gathers_weights: bool) -> Any:
    if not isinstance(mesh, Mesh) or mesh.devices.flat[0].platform != "gpu":
        return None
    options = _GPU_OPTIONS | (_SEVERAL_GPUS_OPTIONS if mesh.size > 1 else {})
    return options | (_GATHERING_OPTIONS if gathers_weights and mesh.shape[TENSOR] > 1 else {})
