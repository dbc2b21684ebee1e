import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.interpreters import partial_eval

from helpers import assert_same_bits
from jaxmp.engine.init import model_loader


def counted_keys():
    rngs = nnx.Rngs(0)
    while True:
        yield rngs.params()


def split_keys():
    rest = jax.random.key(0)
    while True:
        rest, key = jax.random.split(rest)
        yield key


@pytest.mark.parametrize("keys", [counted_keys, split_keys])
def test_the_last_parameter_takes_no_more_work_than_the_first(keys, monkeypatch):
    def build():
        drawn = zip("abcdefghij", keys(), strict=False)
        return nnx.Dict({name: nnx.Param(jax.random.normal(key, (16,))) for name, key in drawn})

    load, expected, prune, lengths = model_loader(build), build(), partial_eval.dce_jaxpr, []

    def counted(jaxpr, *arguments):
        lengths.append(len(jaxpr.eqns))
        return prune(jaxpr, *arguments)

    monkeypatch.setattr(partial_eval, "dce_jaxpr", counted)
    for name in "aj":
        assert_same_bits(load([(name,)]), expected[name][...])
    assert lengths == [1, 1]


def test_a_parameter_that_was_written_in_place_has_its_last_value():
    def build():
        cell = jax.new_ref(jnp.zeros(16))
        cell[3] = jnp.float32(1)
        return nnx.Dict(w=nnx.Param(cell[...]))

    assert_same_bits(model_loader(build)([("w",)]), jnp.eye(16)[3])


def test_scalars_and_arrays_from_outside_become_parameters_of_their_own():
    outside = jnp.arange(3.0)

    def build():
        _, total = jax.jit(lambda: (jnp.float32(1), jnp.float32(2)))()
        values = {"kept": outside, "mixed": outside * total, "scalar": total, "sum": outside.sum()}
        return nnx.Dict({name: nnx.Param(x) for name, x in values.items()})

    load, paths = model_loader(build), [("kept",), ("mixed",), ("scalar",), ("sum",)]
    for x in load(paths):
        x.delete()
    assert [x.tolist() for x in load(paths)] == [[0, 1, 2], [0, 2, 4], 2, 3]
