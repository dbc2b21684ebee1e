import jax
import numpy as np
import pytest

import jaxmp
from helpers import assert_close
from tiny_models import make_batch, make_model, mean_loss, params_of

X = np.random.default_rng(0).normal(size=(2, 8, 32)).astype("f4")
REFUSAL = "no second derivative with respect to their weights"


def penalty(function, x):
    return (jax.grad(lambda x: (function(x) ** 2).sum())(x) ** 2).sum()


@pytest.mark.parametrize("grad", [jax.grad, jaxmp.value_and_grad])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_a_gradient_penalty_is_refused(grad, inner):
    of_weights = inner(lambda mlp, x: penalty(mlp, x))
    with pytest.raises(TypeError, match=REFUSAL):
        jax.eval_shape(grad(of_weights), make_model().blocks[0].mlp, X)


def test_a_hessian_of_the_loss_is_refused():
    def weight_grad(model):
        return jax.grad(mean_loss)(model, make_batch()).blocks[0].mlp.up.weight[...].sum()

    with pytest.raises(TypeError, match=REFUSAL):
        jax.eval_shape(jax.grad(weight_grad), make_model())


def test_a_second_derivative_with_respect_to_the_input_is_plain_jaxs():
    mlp = make_model().blocks[0].mlp
    up, down = (params_of(mlp)[name] for name in ("up", "down"))

    def plain(x):
        return jax.nn.gelu(x @ up["weight"] + up["bias"]) @ down["weight"] + down["bias"]

    with jax.default_matmul_precision("highest"):
        found, expected = (jax.jit(jax.grad(lambda x, f=f: penalty(f, x)))(X) for f in (mlp, plain))
    assert_close(found, expected, 2e-6)
