"""Checks linear layers and the MLP in FP8, against the same roundings in float64."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gpus
import jaxmp
from fp8_reference import E4M3, E5M2, relative_error, rounded
from helpers import as_float64, bf16, f32, mesh_of, put
from jaxmp import nn
from jaxmp.nn.fp8_matmuls import StaysWideWarning
from jaxmp_kernels import choices

FP8 = jaxmp.Policy.from_name("fp8")
X, GRAD = np.random.default_rng(0).normal(size=(2, 128, 64)).astype(bf16)
ON_A_GPU = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])


def drawn(layer):
    generator = np.random.default_rng(1)
    return jax.tree.map(lambda x: (0.2 * generator.normal(size=x.shape)).astype(x.dtype), layer)


def make_mlp(policy=FP8, **options):
    return drawn(nn.MLP(64, 128, policy=policy, rngs=nnx.Rngs(0), **options))


def weighted_sum(layer, x, grad=GRAD):
    return (layer(x).astype(f32) * grad).sum()


def results(layer, x=X, grad=GRAD):
    """Returns the output and the input's gradient, and the weights' as a user's step gets them."""
    graph, params = nnx.split(layer)
    differentiate = jaxmp.value_and_grad(lambda p, batch: weighted_sum(nnx.merge(graph, p), *batch))
    _, grads = differentiate(params, (x, grad))
    return layer(x), jax.grad(weighted_sum, 1)(layer, x, grad), nnx.to_pure_dict(grads)


def run(on_gpu, *arguments):
    with jax.default_device(jax.devices(None if on_gpu else "cpu")[0]):
        return jax.jit(results)(*arguments)


def narrow(x):
    return as_float64(x.astype(bf16))


def forward(layer, x):
    y = narrow(rounded(x, E4M3) @ rounded(layer.weight[...], E4M3))
    return y if layer.bias is None else narrow(y + as_float64(layer.bias[...]))


def backward(layer, x, grad):
    grads = {"weight": rounded(x, E4M3).T @ rounded(grad, E5M2)}
    grads |= {} if layer.bias is None else {"bias": narrow(grad).sum(0)}
    return rounded(grad, E5M2) @ rounded(layer.weight[...], E4M3).T, grads


def test_the_recipe_is_bf16_o2_with_fp8_matmuls():
    assert jaxmp.Policy.from_name("FP8") == jaxmp.Policy(bf16, bf16, f32, matmul="fp8")
    assert jaxmp.Policy.from_name("bf16-O2").matmul is None
    with pytest.raises(ValueError, match=r"matmul cannot be 'int8'. Use \"fp8\""):
        jaxmp.Policy(matmul="int8")


@ON_A_GPU
@pytest.mark.parametrize("grad_dtype", [f32, bf16])
def test_a_linear_layer_rounds_the_operands_of_its_three_matmuls(on_gpu, grad_dtype):
    policy = jaxmp.Policy.from_name("fp8", grad_dtype=grad_dtype)
    layer = drawn(nn.Linear(64, 64, policy=policy, rngs=nnx.Rngs(0)))
    y, x_grad, grads = run(on_gpu, layer)
    expected_x_grad, expected = backward(layer, X, GRAD)
    assert (y.dtype, x_grad.dtype, grads["weight"].dtype) == (bf16, bf16, grad_dtype)
    assert relative_error(y, forward(layer, X)) < 2**-8
    assert relative_error(x_grad, expected_x_grad) < 2**-8
    # An fp32 gradient that had passed through bf16 would be off by 2e-3.
    limit = 2**-8 if grad_dtype == bf16 else 2**-11 if on_gpu else 1e-6
    for name, x in expected.items():
        assert relative_error(grads[name], x) < limit


@ON_A_GPU
@pytest.mark.parametrize(("gated", "fuse"), [(True, True), (False, True), (True, False)])
def test_an_mlp_rounds_as_its_linear_layers_do(on_gpu, gated, fuse):
    mlp = make_mlp(gated=gated, bias=not gated, activation="silu", fuse=fuse)
    y, x_grad, grads = run(on_gpu, mlp)

    between = as_float64 if fuse else narrow  # The kernel casts from fp32.
    names = ["gate", "up"] if gated else ["up"]
    first, *others = (forward(getattr(mlp, name), X) for name in names)
    factor, sigmoid = others[0] if gated else 1, 1 / (1 + np.exp(-first))
    inner = between(first * sigmoid * factor)
    inner_grad, down_grads = backward(mlp.down, inner, GRAD)
    slopes = sigmoid * (1 + first * (1 - sigmoid)) * factor, first * sigmoid
    expected_x_grad, expected = 0, {"down": down_grads}
    for name, slope in zip(names, slopes, strict=False):
        part, expected[name] = backward(getattr(mlp, name), X, between(narrow(inner_grad) * slope))
        expected_x_grad += part
    # A value near a tie may round the other way. FP8's own error is 0.06 to 0.1.
    errors = jax.tree.map(
        relative_error, (y, x_grad, grads), (forward(mlp.down, inner), expected_x_grad, expected)
    )
    assert max(jax.tree.leaves(errors)) < 0.02


@ON_A_GPU
def test_zeros_give_zeros_and_an_outlier_leaves_the_other_tokens_their_precision(on_gpu):
    mlp, zeros = make_mlp(gated=True, bias=False), np.zeros_like(X)
    assert not any(np.any(x) for x in jax.tree.leaves(run(on_gpu, mlp, zeros, zeros)))
    x = X.copy()
    x[0, 0] = 100
    exact = jaxmp.Policy().apply(make_mlp(gated=True, bias=False))(x)
    y = run(on_gpu, mlp, x, GRAD)[0]
    assert max(relative_error(y[0], exact[0]), relative_error(y[1:], exact[1:])) < 0.1


@ON_A_GPU
@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("where", ["input", "gradient", "weight"])
def test_a_value_that_is_not_finite_reaches_the_weights_gradients(on_gpu, value, where):
    mlp, x, grad = make_mlp(gated=True, bias=False), X.copy(), GRAD.copy()
    {"input": x, "gradient": grad, "weight": mlp.up.weight.get_value()}[where][3, 5] = value
    grads = run(on_gpu, mlp, x, grad)[2]
    assert np.isnan(grads["down"]["weight"]).all()
    assert np.isnan(grads["gate"]["weight"]).all()


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "shard_map"])
def test_a_users_own_sharded_step_gives_one_devices_gradients(kind):
    mlp, mesh = (
        make_mlp(gated=True, fuse=False),
        mesh_of(AxisType[kind.replace("shard_map", "Explicit")], data=2),
    )
    graph, params = nnx.split(mlp)

    def loss(params, x, grad):
        return weighted_sum(nnx.merge(graph, params), x, grad)

    def mapped(params, *batch):
        return jax.shard_map(lambda *xs: jax.lax.psum(loss(*xs), "data"), out_specs=P())(
            params, *batch
        )

    expected = jax.jit(jaxmp.value_and_grad(loss))(params, X, GRAD)[1]
    with jax.set_mesh(mesh):
        arguments = put(params, mesh, P()), *put((X, GRAD), mesh, P("data"))
        found = jax.jit(jaxmp.value_and_grad(mapped if kind == "shard_map" else loss))(*arguments)[
            1
        ]
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 1e-3


@pytest.mark.parametrize("batched", ["x", "up.bias", "down.weight"])
def test_the_gradient_of_a_vmap_is_that_of_a_loop(batched):
    """JAX sums the gradient of what a vmap shares, which must happen after FP8 and not in it."""
    graph, params = nnx.split(make_mlp(gated=True))

    def loss(params, factor):
        mlp = nnx.merge(graph, params, copy=True)
        if batched != "x":
            weight = operator.attrgetter(batched)(mlp)
            weight.set_value(weight.get_value() * factor)
        return weighted_sum(mlp, X * factor if batched == "x" else X)

    def gradient(mapped):
        factors = jnp.array([1, 3, -0.5], bf16)
        differentiate = jax.grad(lambda p: mapped(functools.partial(loss, p), factors).sum())
        # XLA would leave out different roundings to bf16 in the two, and so round to other FP8s.
        return jax.jit(differentiate, compiler_options={"xla_allow_excess_precision": False})(
            params
        )

    found, expected = gradient(lambda f, x: jax.vmap(f)(x)), gradient(jax.lax.map)
    assert max(jax.tree.leaves(jax.tree.map(relative_error, found, expected))) < 0.01


@pytest.mark.parametrize("fuse", [True, False])
def test_a_users_own_step_casts_in_the_kernel(fuse):
    with gpus.attached("9.0"), choices.recording() as found:
        jax.jit(results).trace(make_mlp(fuse=fuse))
    assert (found.used, list(found.reasons)) == (["FP8 casts"], [] if fuse else ["FP8 casts"])


def test_a_layer_whose_shape_does_not_suit_stays_in_bf16_and_says_so():
    make = functools.partial(nn.Linear, 64, 24)
    layer = make(policy=FP8, rngs=nnx.Rngs(0))
    with pytest.warns(StaysWideWarning, match=r"stays in bfloat16.*multiple of 16.*64 and 24"):
        y = layer(X)
    np.testing.assert_array_equal(y, jaxmp.Policy.from_name("bf16-O2").apply(layer)(X))


def test_flaxs_layers_say_that_they_have_no_fp8():
    with pytest.warns(UserWarning, match="Flax's stay in bfloat16: layers.0"):
        FP8.apply(nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0))))


def test_a_gpu_without_fp8_is_refused():
    with gpus.attached("8.0"), pytest.raises(ValueError, match=r"not NVIDIA A100.*bf16-O2"):
        jax.eval_shape(make_mlp(), X)


def test_a_second_derivative_is_refused():
    gradient = functools.partial(
        jax.grad(lambda m, x: jnp.square(m(x)).sum().astype(f32), 1), make_mlp()
    )
    with pytest.raises(TypeError, match=r"no second derivative.*bf16-O2"):
        jax.eval_shape(jax.grad(lambda x: gradient(x).astype(f32).sum()), X)
