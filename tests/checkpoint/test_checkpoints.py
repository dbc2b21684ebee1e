import jax
import numpy as np
import optax
import pytest

import jaxmp
from helpers import assert_same_bits
from jaxmp.utils import trees
from tiny_models import make_model


def make_step(sizes, precision="bf16-O2", zero=True, chain=False, pad=8, vocabulary=29, **options):
    tx = jaxmp.adamw(0.1, shard_axis="data" if zero else None, loss_scale="dynamic")
    model = make_model(
        precision,
        layers=4,
        pad_vocab_to=pad,
        vocab_size=vocabulary,
        tie_embeddings=False,
        hidden=16,
    )
    tx = optax.chain(optax.clip_by_global_norm(1), tx) if chain else tx
    return jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*sizes), **options)


def random_state(step):
    """Returns a state on the host whose arrays all differ, so that none can pass for another."""
    generator = np.random.default_rng(0)
    like = step.unstack(step.abstract_state())
    return jax.tree.map(lambda x: np.asarray(generator.uniform(1, 30000, x.shape), x.dtype), like)


@pytest.mark.parametrize(
    ("precision", "chain"),
    [pytest.param("bf16-O2", False, marks=pytest.mark.pinned_only), ("fp16-O2", True)],
)
def test_a_state_survives_a_tour_of_meshes_bit_for_bit(tmp_path, precision, chain):
    tour = [((2, 2, 2), {"virtual_stages": 2}), ((2, 1, 3), {"stage_layers": [0, 3, 1]})]
    if not chain:  # A chain's state is never stacked, so more layouts add nothing for it.
        tour += [((1, 2, 4), {"zero": False}), ((3, 1, 1), {})]
    tour.append(((1, 1, 1), {}))
    steps = [make_step(sizes, precision, chain=chain, **options) for sizes, options in tour]
    expected = random_state(steps[-1])
    state = steps[0].stack(expected)
    for number, (source, target) in enumerate(zip(steps, steps[1:] + steps[:1], strict=True)):
        with jaxmp.Checkpoints(tmp_path / str(number), source) as checkpoints:
            checkpoints.save(state)
        with jaxmp.Checkpoints(tmp_path / str(number), target) as checkpoints:
            state = checkpoints.restore()
        assert_same_bits(target.unstack(state), expected)
        for x, like in zip(*map(jax.tree.leaves, (state, target.abstract_state())), strict=True):
            assert x.sharding.is_equivalent_to(like.sharding, x.ndim)


def test_a_random_key_in_the_optimizers_state_is_restored(tmp_path):
    step = jaxmp.make_train_step(make_model(), optax.noisy_sgd(0.1, key=7), jaxmp.make_mesh(2))
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(step.init())
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        key = checkpoints.restore().optimizer[0].rng_key
    assert jax.random.key_data(key).tolist() == [0, 7]


def test_only_an_embeddings_padding_may_change(tmp_path):
    source = make_step((1, 1, 1))
    saved = random_state(source)
    with jaxmp.Checkpoints(tmp_path, source) as checkpoints:
        with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
            checkpoints.restore()
        checkpoints.save(source.stack(saved))
    with (
        jaxmp.Checkpoints(tmp_path, source) as checkpoints,
        pytest.raises(ValueError, match="would not be the newest"),
    ):
        checkpoints.save(source.init())
    for pad in (2, 20):
        target = make_step((2, 2, 2), pad=pad)
        with jaxmp.Checkpoints(tmp_path, target) as checkpoints:
            found = trees.by_path(jax.device_get(target.unstack(checkpoints.restore())))
        for path, x in trees.by_path(saved).items():
            rows = slice(29) if {"tokens", "output"} & set(path) and "blocks" not in path else ...
            assert_same_bits(found[path][rows], x[rows])
        assert not found["params", "tokens", "weight"][32:].any()
    for vocabulary in (20, 31):
        with (
            jaxmp.Checkpoints(tmp_path, make_step((1, 1, 1), vocabulary=vocabulary)) as checkpoints,
            pytest.raises(ValueError, match=f"has 29 rows, but this run needs {vocabulary}"),
        ):
            checkpoints.restore()
