"""Checks FP8 in the training step: which matmuls take it, and what it combines with."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend import source_info_util

import gpus
import jaxmp
from fp8_reference import relative_error
from helpers import as_float64, assert_same_bits, equations
from jaxmp import peft
from jaxmp.utils import trees
from jaxmp_kernels import backend
from tiny_models import flat, make_batch, make_model, mean_loss

WIDE = {"hidden": 64, "mlp_hidden": 128, "init_std": 0.05}
LORA = peft.LoRA(rank=16, targets=("query", "value", "up"))
LINEAR_LAYERS = {"gpt": 6, "bert": 6, "llama": 7, "t5": 16}
"""These are in one block, or in T5 in one of the encoder and one of the decoder."""


def model_of(family, precision="fp8", **changes):
    sizes = {name: x for name, x in WIDE.items() if (family, name) != ("t5", "init_std")}
    return make_model(precision, family=family, **sizes | changes)


def step_of(model, *sizes, moments="fp32", **options):
    tx = jaxmp.adamw(1e-3, shard_axis="data", mu_dtype=moments, nu_dtype=moments)
    return jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*sizes), **options)


def fp8_matmuls(model, family):
    with backend.abstract_mode():
        jaxpr = step_of(model).trace(make_batch(family=family)).jaxpr
    dots = (x for x in equations(jaxpr) if x.primitive is jax.lax.dot_general_p)
    return sum(all(x.aval.dtype.itemsize == 1 for x in dot.invars) for dot in dots)


@pytest.mark.parametrize("family", LINEAR_LAYERS)
def test_each_linear_layer_of_a_block_has_three_matmuls_in_fp8(family):
    assert fp8_matmuls(model_of(family), family) == 3 * LINEAR_LAYERS[family]


def test_a_block_or_a_layer_opts_out():
    model, wide = model_of("llama", layers=2), jaxmp.Policy.from_name("bf16-O2")
    wide.apply(model.blocks[0])
    wide.apply(model.blocks[1].attention.key)
    wide.apply(model.blocks[1].mlp.down)
    assert fp8_matmuls(model, "llama") == 3 * 5


def test_a_frozen_base_has_no_weight_gradient_and_its_adapters_stay_in_bf16():
    assert fp8_matmuls(model_of("llama", peft=(LORA,)), "llama") == 2 * 7


def test_the_barriers_that_delay_a_cast_or_a_gather_have_no_unused_result():
    """XLA drops such an operand, and the copies of all layers then raise the peak."""
    with backend.abstract_mode():
        step = step_of(model_of("llama"), 1, 2, sequence_parallel=True)
        jaxpr = step.trace(make_batch(family="llama")).jaxpr
    barriers = [
        x
        for x in equations(jaxpr)
        if x.primitive is jax.lax.optimization_barrier_p
        and "nn/fp8_" in source_info_util.summarize(x.source_info)
    ]
    assert len(barriers) == 2 * LINEAR_LAYERS["llama"] + 1
    read = {id(x) for equation in equations(jaxpr) for x in equation.invars}
    assert all(id(x) in read for barrier in barriers for x in barrier.outvars)


@pytest.mark.parametrize(
    ("family", "changes", "sizes", "options"),
    [
        (
            "llama",
            {"layers": 2, "checkpointing": "full"},
            (2, 2, 2),
            {"microbatches": 2, "sequence_parallel": True, "zero_stage": 3, "moments": "bf16"},
        ),
        (
            "gpt",
            {"peft": (LORA,), "checkpointing": "selective"},
            (2,),
            {"microbatches": 2, "zero_stage": 2},
        ),
        pytest.param(
            "t5", {"gated": True, "activation": "gelu-tanh"}, (1, 2), {}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_mesh_is_as_close_to_fp32_as_one_device_is(family, changes, sizes, options):
    """The two do not equal each other: a last bit of bf16 can tip a rounding to FP8."""
    model, batch = model_of(family, **changes), make_batch(family=family)
    gradient = nnx.jit(nnx.grad(mean_loss))
    exact, alone = gradient(jaxmp.Policy().apply(nnx.clone(model)), batch), gradient(model, batch)
    assert 0.03 < relative_error(flat(alone), flat(exact)) < 0.25  # bf16 alone is off by 0.01.
    step = step_of(model, *sizes, **options)
    state, _ = step(step.init(), batch)
    moments, alone = trees.by_path(step.unstack(state).optimizer.mu), trees.by_path(alone)
    for path, x in trees.by_path(exact).items():
        found = 10 * as_float64(moments[path])  # The first moment is the gradient times 1 - b1.
        assert relative_error(found, x) < 1.5 * relative_error(alone[path], x), path


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_infinite_gradient_skips_the_step(on_gpu):
    """The infinity arises between the loss and the last FP8 cast, so nothing else can report it."""

    def loss(params, batch):
        y = nnx.merge(graph, params)(batch["x"]).astype("f4")
        return ((y - jax.lax.stop_gradient(y)) * batch["factor"]).sum()

    policy, devices = jaxmp.Policy.from_name("fp8"), jax.devices(None if on_gpu else "cpu")[:1]
    graph, params = nnx.split(jaxmp.nn.Linear(64, 64, bias=False, policy=policy, rngs=nnx.Rngs(0)))
    mesh = jaxmp.make_mesh(devices=devices)
    step = jaxmp.make_train_step(loss, jaxmp.adamw(0.1, skip_nonfinite=True), mesh, params=params)
    # A clipped gradient times these small inputs would have a finite norm.
    x, state = 1e-30 * np.random.default_rng(0).normal(size=(64, 64)).astype("f4"), step.init()
    before = jax.device_get(state.params)
    # This factor is finite in fp32 and overflows in bf16.
    state, metrics = step(state, {"x": x, "factor": np.full((64, 1), 3.4e38, "f4")})
    assert np.isfinite(metrics.loss)
    assert metrics.skipped
    assert_same_bits(state.params, before)
    assert not step(state, {"x": x, "factor": np.ones((64, 1), "f4")})[1].skipped


@pytest.mark.parametrize("capability", ["8.9", "12.0"])
def test_the_step_lowers_for_other_gpus_with_fp8(capability):
    model, batch = model_of("llama", hidden=128, sequence_length=64), make_batch(2, 0, 64, "llama")
    batch = jax.eval_shape(lambda: batch)
    with gpus.attached(capability):
        step = jaxmp.make_train_step(model, jaxmp.adamw(0.1), gpus.mesh_of(capability))
        found = {name for name in gpus.kernels_in(step.trace(batch)) if "fp8" in name}
    assert found == (set() if capability == "8.9" else {"fp8_cast", "fp8_activation"})


@pytest.mark.gpu
@pytest.mark.parametrize("family", LINEAR_LAYERS)
def test_the_compiled_step_calls_cublaslt_in_fp8_for_each_of_them(family):
    model = model_of(family, hidden=256, sequence_length=64)
    step, batch = step_of(model), make_batch(4, 0, 64, family)
    state = step.init()
    text = step.lower(state, batch).compile().as_text()
    assert text.count('custom_call_target="__cublas$lt$matmul$f8"') == 3 * LINEAR_LAYERS[family]
    with jax.default_device(jax.devices("cpu")[0]):
        gradient, on_cpu = nnx.jit(nnx.grad(mean_loss)), jax.device_get(model)
        emulated = flat(gradient(on_cpu, batch))
        exact = flat(gradient(jaxmp.Policy().apply(on_cpu), batch))
    found = 10 * flat(step(state, batch)[0].optimizer.mu)
    assert relative_error(found, exact) < 1.5 * relative_error(emulated, exact)
