"""Keeps compiled programs on disk, so that a run that restarts does not compile again."""

import os
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_THRESHOLD = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"


def turn_on() -> None:
    """Caches in the user's cache folder, unless JAX's own settings choose a folder or disable it.

    A job of several processes gets no default. Only process 0 writes the cache, and a process that
    misses where another hits would wait for that one to compile with it.
    """
    is_chosen = _FOLDER in os.environ or jax.config.jax_compilation_cache_dir is not None
    if is_chosen or not jax.config.jax_enable_compilation_cache or jax.process_count() > 1:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxmp/compiled")
        # The cache holds executable code, so only its owner may access it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"Compiled programs are not kept: {error}. Set {_FOLDER} to a folder that you can "
            "write, or to nothing.",
            stacklevel=2,
        )
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if _THRESHOLD not in os.environ:  # Initializing the weights takes many short compilations.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()
