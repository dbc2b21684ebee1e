import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmp
from helpers import PEERS, equations
from jaxmp.models.sampling import Sampler
from tiny_models import make_model

SHARES = np.array([0.05, 0.4, 0.25, 0.1, 0.2])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (None, None, None, [0, 1, 0, 0, 0]),
        (1, None, None, SHARES),
        (0.5, None, None, SHARES**2),
        (None, 2, None, SHARES * (SHARES >= 0.25)),
        (None, np.inf, None, SHARES),
        (None, 99, 0.7, SHARES * (SHARES >= 0.2)),
        (0.5, None, 0.7, SHARES**2 * (SHARES >= 0.25)),
        (None, 3, 0.7, SHARES * (SHARES >= 0.25)),
        (None, None, 1e-9, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p, weights):
    logits = jnp.log(np.tile([*SHARES, 9], (20_000, 1)))  # The last is beyond the tokenizer.
    drawn = Sampler.checked(5, temperature, top_k, top_p).draw(jax.random.key(0), logits)
    found, expected = np.bincount(drawn, minlength=5) / 20_000, weights / np.sum(weights)
    np.testing.assert_allclose(found, expected, rtol=0.1)


def test_a_seed_repeats_its_draws_up_to_the_last_position():
    model = jaxmp.load_pretrained(PEERS / "gpt")
    first, again, other = (
        jaxmp.generate(model, [[5, 6]] * 2, temperature=3, seed=seed, end_tokens=())
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert first[0] != first[1]
    assert len(first[0]) == model.config.positions - 1


def test_each_new_token_costs_one_position():
    model = jaxmp.load_pretrained(PEERS / "t5")
    ids, mask = np.ones((3, 16), np.int32), np.ones((3, 16), bool)
    run = jaxmp.models.generation._run.trace(
        model, ids, mask, jax.random.key(0), 9, Sampler(61, 0, None, None), ()
    )
    [loop] = [x for x in equations(run.jaxpr.jaxpr) if x.primitive.name == "while"]
    matmuls = [x for x in equations(loop.params["body_jaxpr"].jaxpr) if "dot" in x.primitive.name]
    shapes = [x.outvars[0].aval.shape for x in matmuls]
    assert {shape[0] for shape in shapes if len(shape) == 2} == {3, model.config.heads}


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "There is no prompt"),
        ([[1], []], {}, "A prompt is empty"),
        ("text", {}, "needs tokenizer="),
        ([29], {}, "has the id 29, but the model knows only 29"),
        ([[0.5]], {}, "a string or a list of ids"),
        ([1] * 9, {}, "has 8 positions, too few for a prompt of 9"),
        ([1] * 4, {"max_tokens": 6}, "Ask for at most 5"),
        ([1], {"max_tokens": 0}, "at least 1"),
        ([1], {"temperature": -1}, "temperature must be at least 0"),
        ([1], {"seed": 2**64}, "seed must be at least 0 and at most 2147483647"),
        ([1], {"top_k": 0}, "top_k, .*leave out for no limit, must be at least 1"),
        ([1], {"top_p": 1.5}, "top_p must be above 0"),
    ],
)
def test_bad_requests_are_named(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        jaxmp.generate(make_model(), prompts, **options)


def test_bert_and_a_diverged_model_are_refused():
    with pytest.raises(ValueError, match="A BERT does not generate"):
        jaxmp.generate(make_model(family="bert"), [1])
    with pytest.raises(ValueError, match="logits are not finite"):
        jaxmp.generate(jax.tree.map(lambda x: x * jnp.nan, make_model()), [1])
