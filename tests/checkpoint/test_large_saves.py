"""A large state is encoded a few arrays at a time, so the host never holds it twice."""

from orbax.checkpoint import v1 as ocp

import jaxmp
from bare_models import abstract_step, numbered
from helpers import assert_same_bits
from jaxmp.checkpoint import orbax_io


def test_a_limited_save_takes_shards_beyond_the_limit_and_opens_again(tmp_path, monkeypatch):
    contexts, step = [], abstract_step(w=(40, 30), v=(8, 8))
    monkeypatch.setattr(orbax_io, "_WRITING_BYTES", 100)
    enter = ocp.Context.__enter__
    monkeypatch.setattr(ocp.Context, "__enter__", lambda x: (contexts.append(x), enter(x))[1])
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state := numbered(step, 1))
        assert_same_bits(checkpoints.restore(), state)
    assert 100 < contexts[0].memory.write_concurrent_bytes <= 2 * 4 * 40 * 30
