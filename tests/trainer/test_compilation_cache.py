import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxmp.trainer import compilation_cache

SETTINGS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A user who has set nothing."""
    before = {name: getattr(jax.config, name) for name in SETTINGS}
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update(SETTINGS[0], None)
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def test_compiled_programs_land_in_the_users_private_cache(home):
    compilation_cache.turn_on()
    jax.config.update(SETTINGS[1], 0)
    jax.jit(lambda x: x + 1)(1)
    assert list((home / "jaxmp/compiled").iterdir())
    assert (home / "jaxmp/compiled").stat().st_mode & 0o777 == 0o700


def test_the_users_choice_and_a_job_of_several_processes_get_no_default(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")
        compilation_cache.turn_on()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    compilation_cache.turn_on()
    assert jax.config.jax_compilation_cache_dir is None


def test_a_cache_that_cannot_be_made_is_reported(home):
    (home / "jaxmp").touch()
    with pytest.warns(UserWarning, match="not kept.*JAX_COMPILATION_CACHE_DIR"):
        compilation_cache.turn_on()
