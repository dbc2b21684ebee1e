"""Checks which kernels a step takes on each GPU, and what a run says about that."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import gpus
import jaxmp
from commands import train
from jaxmp import nn
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_model as make_model_of
from jaxmp.config.build import make_step
from jaxmp.config.presets import PRESETS
from jaxmp.config.sections import MeshConfig
from jaxmp.plan.abstract_run import batch_types
from jaxmp.trainer import kernel_report
from jaxmp_kernels import choices
from jaxmp_kernels.activation import Form, matmul_activation
from tiny_models import make_batch, make_model, mean_loss

IN_PROGRAMS = {
    "attention": {"attention", "attention_backward"},
    "cuDNN attention": {"cudnn"},
    "norms": {"norm", "norm_backward"},
    "the MLP": {"activation", "activation_backward"},
    "cross entropy": {"cross_entropy"},
    "Adam": {"AdamRule"},
}
ALL = set(IN_PROGRAMS) - {"cuDNN attention"}
BLACKWELL = ALL - {"attention", "the MLP"} | {"cuDNN attention"}
BY_GPU = {
    "8.0": {"cuDNN attention"},
    "8.9": {"cuDNN attention"},
    "9.0": ALL,
    "10.0": BLACKWELL,
    "12.0": BLACKWELL,
}
LACKING = {
    "gpt2-124m": set(),
    "gpt-1.3b": set(),
    "gpt3-175b": {"norms"},
    "t5-220m": set(),
    "t5-41b": {"the MLP"},
    "bert-base": set(),
    "llama-1b": set(),
    "llama-8b": set(),
}
LOSS_HALVES = {"softmax_statistics", "dlogits"}
LOSS_IN_HALVES = {"gpt3-175b", "t5-41b", "llama-8b"}
ON_NEWEST = "t5-220m", "llama-1b", "llama-8b"  # With the default step, they take every kernel.
SIZES = {"hidden": 128, "heads": 2, "sequence_length": 64, "pad_vocab_to": 128}


def one_layer(config):
    """All of a model's blocks, and so all of its stages, make the same choices."""
    mesh = MeshConfig(1, config.mesh.tensor, sequence_parallel=config.mesh.sequence_parallel)
    rows = config.micro_batch or config.global_batch
    model = dataclasses.replace(config.model, layers=1)
    return dataclasses.replace(config, model=model, mesh=mesh, global_batch=rows)


def test_every_full_size_preset_is_listed():
    assert {name for name in PRESETS if "tiny" not in name} == set(LACKING)


def in_program(names):
    return set().union(*map(IN_PROGRAMS.get, names))


@pytest.mark.parametrize("capability", gpus.GPUS)
def test_the_default_step_lowers_for_each_gpu_with_the_kernels_that_it_reports(capability):
    # The default's own sizes would need padding, and so be left to cuDNN.
    config = parse_train(["--model.sequence-length", "128", "--model.head-size", "64"])
    mesh, expected = gpus.mesh_of(capability), BY_GPU[capability]
    with gpus.attached(capability):
        step, batch = make_step(config, mesh), batch_types(config)
        with kernel_report.tracing(step, mesh, batch) as found:
            assert gpus.kernels_in(step.trace(batch)) == in_program(expected)
    assert (set(found.used), set(found.reasons)) == (expected, ALL - expected - {"attention"})


@pytest.mark.parametrize(
    "preset",
    [x if x in ON_NEWEST else pytest.param(x, marks=pytest.mark.pinned_only) for x in LACKING],
)
@pytest.mark.parametrize(
    "capability",
    # 8.9 takes the kernels of 8.0, none of which depends on shared memory.
    ["9.0", *(pytest.param(x, marks=pytest.mark.slow) for x in ("8.0", "10.0", "12.0"))],
)
def test_each_full_size_presets_layers_lower_for_each_gpu(capability, preset):
    """Adam's choice does not depend on a model's shapes, and is the default step's."""
    config, expected = one_layer(PRESETS[preset]()), BY_GPU[capability] - LACKING[preset]
    mesh, parallel = gpus.mesh_of(capability, 1, config.mesh.tensor), config.mesh.sequence_parallel
    with gpus.attached(capability):
        build = functools.partial(make_model_of, config)
        step = jaxmp.make_train_step(build, optax.sgd(0.1), mesh, sequence_parallel=parallel)
        found = gpus.kernels_in(step.trace(batch_types(config)))
    if preset in LOSS_IN_HALVES and "cross entropy" in expected:
        assert found == in_program(expected - {"Adam", "cross entropy"}) | LOSS_HALVES
    else:
        assert found == in_program(expected - {"Adam"})


@pytest.mark.parametrize(
    ("capability", "flags", "lines"),
    [
        (
            "12.0",
            "--model.vocab-size 50257 --model.attention-dropout 0.1",
            [
                "Fused kernels: norms, cross entropy, Adam",
                "Not fused: attention. The kernel needs an NVIDIA GPU of compute capability 9.0, "
                "not NVIDIA GeForce RTX 5090 (compute capability 12.0), and cuDNN has no dropout "
                "that follows a JAX key.",
                "Not fused: the MLP. The kernel needs an NVIDIA GPU of compute capability 9.0, not "
                "NVIDIA GeForce RTX 5090 (compute capability 12.0).",
            ],
        ),
        (
            "9.0",
            "--no-kernels --precision fp32 --model.hidden 48 --optimizer.mu-dtype int8",
            [
                "Fused kernels: Adam",
                "Not fused: norms. The kernel is turned off by --no-kernels.",
                "Not fused: attention. The kernel needs a 16-bit compute dtype.",
                "Not fused: the MLP. The kernel is turned off by --no-kernels.",
                "Not fused: cross entropy. The kernel is turned off by --no-kernels.",
                "Not fused: part of Adam. The kernel needs, for fp16 and int8 moments, rows of a "
                "multiple of 32 elements and a multiple of 1024 in all.",
            ],
        ),
    ],
)
def test_a_run_says_why_it_leaves_a_kernel_out(capability, flags, lines):
    config, mesh = parse_train(["--model.layers", "1", *flags.split()]), gpus.mesh_of(capability)
    with gpus.attached(capability), nn.use_kernels(config.kernels):
        step = make_step(config, mesh)
        with kernel_report.tracing(step, mesh, batch_types(config)) as found:
            assert list(kernel_report.lines(found)) == lines


def test_a_run_on_a_cpu_says_that_it_has_no_kernels(old_run, capsys):
    assert train(old_run, "--steps 4") == 0
    assert "Fused kernels: none. Those for attention, norms, the MLP" in capsys.readouterr().out


def test_a_cpu_mesh_or_default_device_takes_no_kernel_on_a_machine_with_a_gpu():
    model, batch, cpu = make_model("bf16-O2", **SIZES), make_batch(8, 0, 64), jax.devices("cpu")
    step = jaxmp.make_train_step(model, jaxmp.adamw(0.1), jaxmp.make_mesh(devices=cpu[:1]))
    with gpus.attached("9.0"), choices.recording() as found:
        assert "dot_product_attention" not in str(step.trace(batch).jaxpr)
        with jax.default_device(cpu[0]):
            jax.jit(mean_loss).trace(model, batch)
    assert (found.used, set(found.reasons)) == ([], ALL)


def test_without_a_mesh_the_arguments_decide_when_the_program_is_lowered():
    model, batch = make_model("bf16-O2", **SIZES), make_batch(8, 0, 64)
    with gpus.attached("9.0"):
        traced = jax.jit(jax.grad(mean_loss)).trace(model, batch)
        assert "dot_product_attention_bwd" in str(traced.jaxpr)
        assert "custom_call @" not in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize(
    ("capability", "size", "fused"),
    [("9.0", 256, True), ("9.0", 264, False), ("8.0", 256, False), ("10.0", 256, False)],
)
def test_only_hopper_gives_heads_of_256_to_cudnn(capability, size, fused):
    policy = jaxmp.Policy.from_name("bf16-O2")
    layer = nn.SelfAttention(size, 1, policy=policy, rngs=nnx.Rngs(0))
    gradient = jax.jit(jax.grad(lambda x: layer(x).astype(jnp.float32).sum()))
    with gpus.attached(capability):
        traced = gradient.trace(jax.ShapeDtypeStruct((2, 64, size), jnp.bfloat16))
        assert ("dot_product_attention_bwd" in str(traced.jaxpr)) == fused


def test_a_kernel_that_is_demanded_is_refused_on_a_gpu_that_lacks_what_it_needs():
    x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    fused = functools.partial(matmul_activation, form=Form("relu"), implementation="pallas")
    with (
        gpus.attached("10.0"),
        pytest.raises(ValueError, match=r"capability 9\.0, not NVIDIA B200"),
    ):
        jax.eval_shape(fused, [(x, x)])


def test_which_transformations_keep_the_kernels():
    model, batch = make_model("bf16-O2", attention="xla", **SIZES), make_batch(8, 0, 64)
    narrow = make_model("bf16-O2", attention="xla", **SIZES | {"hidden": 80})
    gradient, pair = jax.jit(jax.grad(mean_loss)), jax.tree.map(lambda x: np.stack([x, x]), batch)
    input_grad, x = (
        jax.grad(lambda x: model.blocks[0].mlp(x).sum().astype("float32")),
        np.ones((4, 64, 128), "f"),
    )
    with gpus.attached("9.0"):
        with nn.use_kernels(False):
            assert not gpus.kernels_in(gradient.trace(model, batch))
        forward = gpus.kernels_in(jax.jit(mean_loss).trace(model, batch))
        assert forward == {"norm", "activation", "softmax_statistics"}
        assert not gpus.kernels_in(jax.jit(jax.vmap(gradient, (None, 0))).trace(model, pair))
        with pytest.raises(TypeError, match=r"no second derivative.*use_kernels"):
            jax.make_jaxpr(jax.grad(lambda x: input_grad(x).sum()))(x)
        assert gpus.kernels_in(gradient.trace(narrow, batch)) == {"cross_entropy"}

        with jax.sharding.use_abstract_mesh(
            mesh := gpus.mesh_of("9.0", 2).update(
                axis_sizes=(2,), axis_names=("data",), axis_types=(jax.sharding.AxisType.Explicit,)
            )
        ):
            arguments = [
                jax.tree.map(lambda x, s=spec: typed(x, jax.NamedSharding(mesh, s)), tree)
                for tree, spec in ((model, P()), (batch, P("data")))
            ]
            assert not gpus.kernels_in(gradient.trace(*arguments))
            on_device = jax.grad(lambda m, b: jax.lax.pmean(mean_loss(m, b), "data"))
            mapped = jax.jit(jax.shard_map(on_device, out_specs=P()))
            assert gpus.kernels_in(mapped.trace(*arguments)) == gpus.LAYER_KERNELS


def typed(x, sharding):
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
