import gc
import os

import jax
import pytest

from jaxmp_kernels import hardware

# In the environment, so that the tests' subprocesses follow. `make test-gpu` sets "cuda,cpu".
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""  # Keeps `jaxmp train` out of the home folder.
# Otherwise tests that run in a pod or under a launcher would try to join that job.
for name in list(os.environ):
    if name.startswith(("KUBERNETES_", "SLURM_", "OMPI_", "PMI_", "WORLD_SIZE", "JAX_COORDINATOR")):
        del os.environ[name]
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes many objects that live on, and each collection would search them all.
gc.set_threshold(200_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and hardware.default().capability != (9, 0):
        pytest.skip("needs an H100 or another Hopper GPU; run `make test-gpu`")
