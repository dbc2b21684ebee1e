"""Keeps compiled programs on disk, so that a run that restarts does not compile again."""

import os
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_THRESHOLD = "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"


def turn_on() -> None:
    """Uses the user's cache folder, unless JAX's own settings name another, or none.

    A job of several processes gets no default. Only its first process writes, and those that miss
    what it finds would wait for it to compile with them.
    """
    is_chosen = _FOLDER in os.environ or jax.config.jax_compilation_cache_dir is not None
    if is_chosen or not jax.config.jax_enable_compilation_cache or jax.process_count() > 1:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxmp/compiled")
        # What is in it gets run, so it is for its owner alone.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"Compiled programs are not kept: {error}. Set {_FOLDER} to a folder that you can "
            "write, or to nothing.",
            stacklevel=2,
        )
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if _THRESHOLD not in os.environ:  # Making the first weights takes many short compilations.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()
