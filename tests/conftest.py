import gc
import json
import os
import shutil
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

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


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python would each search those objects several times as they exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and hardware.default().capability != (9, 0):
        pytest.skip("needs an H100 or another Hopper GPU; run `make test-gpu`")


PAIRS = {"red": "rot", "blue": "blau", "two": "zwei", "yes": "ja"}


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    path.write_text("".join(json.dumps({"input": a, "output": b}) + "\n" for a, b in PAIRS.items()))
    return path


@pytest.fixture
def old_run(tmp_path):
    """Made in format 1 by `train(out, "--steps 4")`. Never make it again: users have such runs."""
    return Path(shutil.copytree(Path(__file__).parent / "fixtures" / "run-v1", tmp_path / "run"))


@pytest.fixture(autouse=True, scope="session")
def share_compilations(tmp_path_factory):
    """All workers share one compilation cache. JAXMP_TEST_CACHE names one that outlives the run."""
    if jax.default_backend() != "cpu":
        yield
        return
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAXMP_TEST_CACHE", str(shared)))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
