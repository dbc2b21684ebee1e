"""Checks the MLP around its kernels. On a CPU, their reference stands in for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxmp
from jaxmp import nn, peft
from jaxmp.nn import fused_mlp, mlp
from jaxmp.nn.dropout import use_masks
from jaxmp.parallel.weight import tensor_spec
from jaxmp.utils import trees
from jaxmp_kernels import backend, choices
from tiny_models import flat, make_batch, make_model

HIDDEN, INNER, SHAPE = 128, 512, (4, 64, 128)
X, GRAD = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype(jnp.bfloat16)
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
gpu = pytest.mark.gpu


@pytest.fixture
def fused(monkeypatch):
    """The MLP takes the path that is built around its kernels, or the test fails."""

    def can_fuse(*arguments):
        if not backend.mode().layer_kernels:
            return False
        with backend.abstract_mode():
            assert fused_mlp.can_fuse(*arguments)
        return True

    monkeypatch.setattr(mlp, "can_fuse", can_fuse)


def make_block(precision="bf16-O2", lora=None, block=(), **options):
    """Returns a block with nothing but its MLP. Its weights are off 0, and exact in bf16."""
    policy = jaxmp.Policy.from_name(precision)
    model = nn.Block(
        attention_norm=Identity(),
        attention=Nothing(),
        mlp_norm=Identity(),
        mlp=nn.MLP(HIDDEN, INNER, policy=policy, rngs=nnx.Rngs(0), **options),
        policy=policy,
        **dict(block),
    )
    model = peft.apply(model, lora) if lora else model
    generator = np.random.default_rng(0)
    draw = lambda x: (0.1 * generator.normal(size=x.shape)).astype(jnp.bfloat16)  # noqa: E731
    return jax.tree.map(lambda x: jnp.asarray(draw(x).astype(x.dtype)), model)


class Identity(nnx.Module):
    def __call__(self, x, dtype=None):
        return x


class Nothing(nnx.Module):
    def __call__(self, x, **_):
        return jnp.zeros_like(x)


def keys():
    return nn.sample_keys(jax.random.key(0), jnp.arange(len(X)))


def output_and_pullback(block, x):
    graph, params, rest = nnx.split(block, nnx.Param, ...)
    return jax.vjp(lambda params, x: nnx.merge(graph, params, rest)(x, keys()), params, x)


def output_and_gradients(block, x):
    y, pullback = output_and_pullback(block, x)
    params, x = pullback(GRAD.astype(y.dtype))
    return {"y": y, "x": x, "params": nnx.to_pure_dict(params)}


def assert_near(found, expected, limit):
    for path, x in trees.by_path(expected).items():
        error = np.linalg.norm(flat(trees.by_path(found)[path]) - flat(x))
        assert error < limit * np.linalg.norm(flat(x)), path


def lora(*targets, dropout=0.0):
    return peft.LoRA(4, 8, dropout, targets or ("*",))


SWIGLU = {"gated": True, "activation": "silu", "bias": False}
FULL, SELECTIVE = ({"block": {"checkpointing": name}} for name in ("full", "selective"))


@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(
    "options",
    [
        SWIGLU | {"lora": lora()},
        {"gated": True, "dropout": 0.25, "lora": lora("gate", "up", dropout=0.25)} | SELECTIVE,
        {"gated": True} | FULL,
        {"dropout": 0.25},
        pytest.param(SWIGLU, marks=gpu),
        pytest.param(SWIGLU | {"lora": lora("up")} | FULL, marks=gpu),
        pytest.param({"lora": lora(), "precision": "fp16-O1"}, marks=gpu),
        pytest.param({"activation": "gelu"} | SELECTIVE, marks=gpu),
    ],
)
def test_the_fused_mlp_has_the_gradients_of_the_plain_one_in_fp32(options):
    """The limit is four roundings."""
    run = jax.jit(output_and_gradients, compiler_options=UNTUNED)
    found = run(make_block(**options), X)
    with nn.use_kernels(False):
        plain = make_block(**options | {"precision": "fp32", "block": {}})
        assert_near(found, run(plain, X.astype(np.float32)), 2**-7)


@pytest.mark.usefixtures("fused")
def test_tensor_ranks_drop_the_elements_that_one_device_drops():
    options = {"gated": True, "dropout": 0.25, "lora": lora("gate", "down")}
    block, mesh = make_block(**options), jaxmp.make_mesh(tensor=2)

    def specs_of(tree):
        is_weight = lambda x: isinstance(x, nnx.Variable)  # noqa: E731
        return jax.tree.map(lambda x: tensor_spec(x.tensor_dim), tree, is_leaf=is_weight)

    params = nnx.to_pure_dict(specs_of(nnx.state(block, nnx.Param)))
    specs = {
        "in_specs": (specs_of(block), P()),
        "out_specs": {"y": P(), "x": P(), "params": params},
    }
    block = jax.device_put(
        block, jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs_of(block))
    )
    found = jax.jit(jax.shard_map(output_and_gradients, mesh=mesh, **specs))(block, X)
    with nn.use_kernels(False):
        plain = make_block("fp32", **options)
        assert_near(found, jax.jit(output_and_gradients)(plain, X.astype(np.float32)), 2**-7)


@pytest.mark.usefixtures("fused")
def test_a_llama_with_lora_has_one_devices_gradients_under_sequence_parallelism():
    sizes = {"hidden": 128, "heads": 2, "sequence_length": 64, "mlp_hidden": 256, "init_std": 0.05}

    def first_gradients(mesh, **options):
        model = make_model("bf16-O2", "fp32", "llama", [lora("mlp")], **sizes)
        step = jaxmp.make_train_step(model, jaxmp.adamw(1e-3, b1=0), mesh, **options)
        return step(step.init(), make_batch(4, 0, 64))[0].optimizer.mu

    found = first_gradients(jaxmp.make_mesh(tensor=2), sequence_parallel=True)
    with nn.use_kernels(False):
        assert_near(found, first_gradients(jaxmp.make_mesh()), 2**-5)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    ("options", "count"),
    [
        (SWIGLU, 2),
        (SWIGLU | {"lora": lora(), "dropout": 0.1}, 2),
        (SWIGLU | SELECTIVE, 2),
        (SWIGLU | FULL, 0),
        (SELECTIVE, 1),
        ({"activation": "relu"} | SELECTIVE, 1),
    ],
)
def test_how_many_wide_arrays_the_backward_pass_keeps(options, count, kernels):
    with backend.abstract_mode(), nn.use_kernels(kernels):
        _, pullback = jax.eval_shape(output_and_pullback, make_block(**options), X)
    assert sum(x.size == X.size // HIDDEN * INNER for x in jax.tree.leaves(pullback)) == count


@pytest.mark.parametrize("options", [SWIGLU | FULL, SWIGLU | SELECTIVE, FULL, SELECTIVE])
def test_recomputation_does_not_run_the_forward_kernel_again(options):
    with backend.abstract_mode():
        traced = jax.jit(output_and_gradients).trace(make_block(**options), X)
    assert traced.lower().as_text().count(f"call @{backend.STAND_IN}") == 2


@pytest.mark.parametrize(
    ("options", "masks", "reason"),
    [
        ({"fuse": False}, "hashed", "fuse=False"),
        ({"lora": lora("down", dropout=0.1)}, "hashed", "no LoRA dropout"),
        ({"dropout": 0.1}, "drawn", "checkpoint format 1 or 2"),
    ],
)
def test_what_the_kernel_lacks_is_reported(options, masks, reason):
    with backend.abstract_mode(), use_masks(masks), choices.recording() as found:
        jax.eval_shape(output_and_gradients, make_block(**options), X)
    assert reason in found.reasons["the MLP"]
