"""Checks how the layers use their kernels. On a CPU, each kernel's reference stands in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxmp
from gpus import kernels_in
from helpers import assert_close
from jaxmp import nn, peft
from jaxmp.nn import fused_mlp, mlp
from jaxmp.utils import trees
from jaxmp_kernels import backend, hardware
from tiny_models import flat, make_batch, make_model

SIZES = {"hidden": 128, "heads": 2, "sequence_length": 64, "pad_vocab_to": 128, "init_std": 0.05}
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
gpu = pytest.mark.gpu


@pytest.fixture
def fused_on_a_cpu(monkeypatch):
    """The MLP takes the path that is built around its kernel."""

    def can_fuse(*arguments):
        with backend.abstract_mode():
            return fused_mlp.can_fuse(*arguments)

    monkeypatch.setattr(mlp, "can_fuse", can_fuse)


def assert_near(found, expected, limit):
    for path, x in trees.by_path(expected).items():
        if path[-2:] != ("key", "bias"):  # Its gradient is zero.
            error = np.linalg.norm(flat(trees.by_path(found)[path]) - flat(x))
            assert error <= limit * np.linalg.norm(flat(x)), path


@pytest.mark.usefixtures("fused_on_a_cpu")
@pytest.mark.parametrize(
    ("precision", "changes"),
    [
        ("bf16-O2", {}),
        ("fp16-O1", {"activation": "silu", "peft": (peft.LoRA(),)}),
        pytest.param("bf16-O2", {"dropout": 0.1}, marks=gpu),
        pytest.param("fp16-O2", {"activation": "silu", "fp32_residual": True}, marks=gpu),
        pytest.param("bf16-O1", {"checkpointing": "full"}, marks=gpu),
        pytest.param("bf16-O2", {"checkpointing": "selective"}, marks=gpu),
        pytest.param("bf16-O2", {"peft": (peft.LoRA(),)}, marks=gpu),
    ],
)
def test_fused_layers_have_the_gradients_of_plain_ones_in_fp32(precision, changes):
    """The limits are sixteen roundings."""
    limit = 2**-5 if precision.startswith("bf16") else 2**-8
    batch, keys = make_batch(4, 0, 64), nn.sample_keys(jax.random.key(0), jnp.arange(4))
    model, wide = (make_model(precision, **SIZES | changes) for _ in range(2))

    def differentiate(model):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        loss = lambda params, batch: nnx.merge(graph, params, rest).loss(batch, keys)  # noqa: E731
        return jaxmp.value_and_grad(loss)(params, batch)

    with nn.use_kernels(False):
        expected = jax.jit(differentiate, compiler_options=UNTUNED)(jaxmp.Policy().apply(wide))
    traced = jax.jit(differentiate, compiler_options=UNTUNED).trace(model)
    if hardware.default().capability:
        assert kernels_in(traced) >= {"norm", "norm_backward", "cross_entropy"}
    found = traced.lower().compile()(model)
    assert_close(found[0], expected[0], limit)
    assert_near(found[1], expected[1], limit)


@pytest.mark.usefixtures("fused_on_a_cpu")
def test_a_fused_mlp_under_sequence_parallelism_has_one_devices_gradients():
    def first_gradients(mesh, **options):
        tx = jaxmp.adamw(1e-3, b1=0)
        step = jaxmp.make_train_step(make_model("bf16-O2", **SIZES), tx, mesh, **options)
        return step(step.init(), make_batch(4, 0, 64))[0].optimizer.mu

    found = first_gradients(jaxmp.make_mesh(tensor=2), sequence_parallel=True)
    with nn.use_kernels(False):
        assert_near(found, first_gradients(jaxmp.make_mesh()), 2**-5)
