"""Sets up a command's devices, before JAX has used any."""

import jax

from jaxmp.config.sections import ClusterConfig
from jaxmp.trainer import cluster, compilation_cache, gpu_memory


def open_devices(
    cpu_devices: int | None, memory_fraction: float | None, job: ClusterConfig
) -> None:
    if cpu_devices is not None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    gpu_memory.set_share(memory_fraction)
    cluster.join(job, uses_gpus=cpu_devices is None)
    compilation_cache.turn_on()
